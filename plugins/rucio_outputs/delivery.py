"""The delivery that has Rucio copy each job's files from temporary storage to the task's destination."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from plugins.data.web import ErrorReply
from plugins.rucio_outputs import catalogue, names
from plugins.rucio_outputs.catalogue import OutputRules, Session, is_set_up, noted_rules, session_for
from plugins.rucio_outputs.names import final_lfns, first_lfn, transfer_container
from plugins.rucio_outputs.transfers import RESUBMIT, Batch, Verdicts
from worker.api import (
    DAY,
    Delivery,
    EventKind,
    JobState,
    Listener,
    Lost,
    Pending,
    Plan,
    Record,
    Refuse,
    Services,
    Succeeded,
    TaskEvent,
    TaskRequest,
    clock,
    from_ranges,
    outputs,
    quoted,
)


class RucioTransfers(Delivery):
    order = 20
    moves_files = True

    def in_use(self) -> bool:
        return is_set_up(self.settings)

    def applies(self, request: TaskRequest) -> bool:
        return outputs.through_rucio(request)

    def deliver(self, record: Record, request: TaskRequest, jobs: Sequence[Succeeded]) -> Verdicts:
        verdicts: Verdicts = {}
        groups = defaultdict(list)
        artifacts = self.services.artifacts.of(record.name)
        storage_of = {
            number: artifacts.load(record.artifacts[outputs.temporary_sites_artifact(number)], dict[str, str])
            for number in {job.round for job in jobs}
        }
        for job in self._storing(record, jobs):
            if fault := registration_fault(request, job, storage_of[job.round]):
                verdicts[job.id] = Lost(fault)
            else:
                groups[transfer_container(request, job.report.outputs), job.round].append(job)
        if not groups:
            return verdicts
        try:
            with session_for(self.services, request) as session:
                rules = OutputRules(self.services, session, record.name, str(request.output.destination))
                for (container, round_), some in groups.items():
                    verdicts |= self._advance(Batch(session, rules, request, container, round_), record, some)
                are_the_last = record.ended and record.counts.get(JobState.TRANSFERRING) == len(jobs)
                if are_the_last and not any(isinstance(verdict, Pending) for verdict in verdicts.values()):
                    close_blocks(self.services, session, record)
        except Refuse as error:  # The user's proxy or Rucio account is at fault, and the user can fix that.
            waiting = [job for some in groups.values() for job in some]
            found: Verdicts = {job.id: Pending(f"The transfer waits. {error}") for job in waiting}
            verdicts |= self._without_abandoned(found, record, waiting)
        return verdicts

    def _storing(self, record: Record, jobs: Sequence[Succeeded]) -> list[Succeeded]:
        """Return the jobs that should have stored files. Probe jobs, for example, store none."""
        artifacts = self.services.artifacts.of(record.name)
        plans = {record.rounds[job.round].plan for job in jobs if not job.report.outputs}
        without_outputs = {
            spec.id for plan in plans for spec in artifacts.load(plan, Plan).jobs if not spec.keep_outputs
        }
        return [job for job in jobs if job.id not in without_outputs]

    def _advance(self, batch: Batch, record: Record, jobs: list[Succeeded]) -> Verdicts:
        try:
            found = batch.advance(jobs)
        except ErrorReply as error:
            if not error.kind:  # Rucio's own errors have an ExceptionClass, so this is an outage.
                raise
            said = f"Rucio does not take the job's files: {error.words} ({error.kind})."
            found = {job.id: Pending(said, failing=True) for job in jobs}
        verdicts = self._without_abandoned(found, record, jobs)
        batch.withdraw(job for job in jobs if isinstance(verdicts.get(job.id), Lost))
        return verdicts

    def _without_abandoned(self, found: Verdicts, record: Record, jobs: list[Succeeded]) -> Verdicts:
        """Change a Pending verdict to Lost if the user has given up the transfer, or if it takes too long."""
        verdicts, given_up = dict(found), [from_ranges(round_.transfers_given_up) for round_ in record.rounds]
        for job in jobs:
            if isinstance(verdict := found.get(job.id), Pending):
                verdicts[job.id] = (
                    Lost(f"The user gave up the transfer of the job's files. Last status: {verdict.note}")
                    if job.id in given_up[job.round]
                    else self._in_time(verdict, record, job)
                )
        return verdicts

    def _in_time(self, verdict: Pending, record: Record, job: Succeeded) -> Pending | Lost:
        settings = self.settings.stageout
        # The end time comes from the job and may be wrong, so it is kept within the task's lifetime.
        ended = max(job.attempt.ended or 0, record.created)
        if clock.now() > min(ended + settings.transfer_days * DAY, record.expires):
            return Lost(f"The job's files did not arrive in time. {RESUBMIT} Last status: {verdict.note}")
        return Pending(verdict.note, settings.transfer_interval_s, verdict.failing)


def registration_fault(request: TaskRequest, job: Succeeded, storage_of: Mapping[str, str]) -> str | None:
    """Return why the job's files must not be registered, or None. The URL in its report is never used.

    `storage_of` gives the temporary storage site for each site where a job may have run.
    """
    if fault := outputs.report_fault(request, job.id, job.report):
        return fault
    files = job.report.outputs
    firsts = {first_lfn(request, job.id, file.lfn) for file in files}
    whole = firsts <= {file.lfn for file in files}
    if not whole or firsts not in [final_lfns(request, job.id, again) for again in (0, job.round)]:
        return "The job's report does not list the files that the job was to store."
    final, temporary = outputs.task_folder(request, ()), outputs.temporary_folder(request)
    temporary_site = storage_of.get(job.attempt.site or "*") or storage_of.get("*")
    for file in files:
        own, _, ending = (file.temporary_lfn or "").rpartition(".")
        if own != temporary + file.lfn.removeprefix(final) or not re.fullmatch("[0-9a-f]{16}", ending):
            return f"The job's report puts {file.lfn} outside its place in the task's temporary folder."
        if file.site != temporary_site:
            return (
                f"The job's report puts {file.lfn} at {quoted(file.site, 100)}, "
                "which is not its site's storage."
            )
    return None


class CloseBlocks(Listener):
    """Closes a task's blocks when it has ended. A later round has blocks of its own."""

    def in_use(self) -> bool:
        return is_set_up(self.settings)

    def hear(self, event: TaskEvent) -> None:
        record = self.services.store.get(event.task) if event.kind == EventKind.TASK_ENDED else None
        if not record or not record.ended or not noted_rules(self.services, record):
            return
        # After a kill, some files may still be in transfer. RucioTransfers closes the blocks after those.
        if not record.counts.get(JobState.TRANSFERRING):
            with session_for(self.services, self.services.store.request(record.name)) as session:
                close_blocks(self.services, session, record)


def close_blocks(services: Services, session: Session, record: Record) -> None:
    for container in noted_rules(services, record):
        for block in catalogue.contents(session, container):
            if names.round_of(block, record.name) in range(len(record.rounds)):
                catalogue.close(session, block)
