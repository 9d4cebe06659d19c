"""Tells crabserver of each job's files, and hands those that are to be published to CRAB's Publisher.

Every call is safe to repeat, so we do not store which calls a job has already had.
"""

import hashlib
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache

from plugins.crabserver import file_rows
from plugins.crabserver.clients import Duplicate, Outage, Rejected, UnclearServerError, clients_of, fit
from plugins.crabserver.runtime_files import UNREAD, unread_files, upload_runtime_files
from plugins.crabserver.settings import CrabserverSettings
from plugins.crabserver.store import CRABSERVER, cursor_of
from plugins.rucio_outputs.catalogue import noted_rules
from worker.api import (
    Delivery,
    FileKind,
    Lost,
    OutputFile,
    Pending,
    Plan,
    Record,
    Succeeded,
    TaskRequest,
    clock,
    input_of,
    outputs,
    replace,
    work,
)

PUBLISHER = "schedd"
"""The `asoworker` of the Publisher that needs nothing of Rucio."""
_RUN_S = 20
"""After this long no further job is started, so that a large task does not delay other tasks."""
_REFUSED_PAUSE_S = 600

Outcomes = Mapping[str, Pending | Lost]


class _ToCrabserver(Delivery):
    def in_use(self) -> bool:
        return bool(self.settings.of(CrabserverSettings).url)

    def applies(self, request: TaskRequest) -> bool:
        return self.in_use() and request.origin == CRABSERVER

    def _each(
        self,
        record: Record,
        request: TaskRequest,
        jobs: Sequence[Succeeded],
        send: Callable[[Succeeded], None],
    ) -> Outcomes:
        if not cursor_of(record).lists_files:
            return {}
        pause, deadline = self.settings.of(CrabserverSettings).report_retry_s, time.monotonic() + _RUN_S
        outcomes: dict[str, Pending | Lost] = {}
        for_the_rest = None
        for job in jobs:
            if fault := outputs.report_fault(request, job.id, job.report):
                outcomes[job.id] = Lost(fault)
            elif for_the_rest:
                outcomes[job.id] = for_the_rest
            else:
                try:
                    send(job)
                except file_rows.TooLarge as error:
                    outcomes[job.id] = Lost(
                        f"crabserver cannot record the job's files: {error}. Submit its work in smaller jobs."
                    )
                except Rejected as error:
                    # The job must not be run again: crabserver would keep this attempt's checksums in the
                    # rows that it has accepted.
                    outcomes[job.id] = _waiting(error, _REFUSED_PAUSE_S)
                    self._warn_of_refusal(record, error)
                except UnclearServerError as error:
                    outcomes[job.id] = _waiting(error, pause)
                except Outage as error:
                    outcomes[job.id] = for_the_rest = _waiting(error, pause)
                if time.monotonic() > deadline and not for_the_rest:
                    for_the_rest = Pending("Its files are being reported to crabserver.", seconds=0)
        return outcomes

    def _warn_of_refusal(self, record: Record, error: Rejected) -> None:
        warning = fit(
            "Some jobs stay `transferring` for as long as crabserver refuses their files. "
            f"Write to {self.settings.contact}. {error}"
        )
        self.services.store.update(record.name, lambda record: record.with_warnings([warning]))


def _waiting(error: Exception, seconds: float) -> Pending:
    return Pending(f"Its files have yet to be reported. {error}", seconds)


class FileRecords(_ToCrabserver):
    """Records each job's files in crabserver, for `crab report`, `getoutput`, `getlog` and `recover`, and for
    the Publisher."""

    order = 60

    def deliver(self, record: Record, request: TaskRequest, jobs: Sequence[Succeeded]) -> Outcomes:
        artifacts = self.services.artifacts.of(record.name)
        plans = {record.rounds[job.round].plan for job in jobs}
        specs = {spec.id: spec for plan in plans for spec in artifacts.load(plan, Plan).jobs}
        # The client ignores probe jobs.
        kept = [job for job in jobs if specs[job.id].keep_outputs]
        input_ = input_of(record, request, artifacts)
        read = {job.id: input_.read(specs[job.id], job.report, job.attempt.events) for job in kept}
        # Automatic splitting stops most jobs early, and its tail jobs list the files that they take over.
        by_time = request.data.splitting.lower() == "automatic"
        unread = {
            job.id: sorted(
                job.report.skipped if by_time else {*specs[job.id].files} - {*work.files_of(read[job.id])}
            )
            for job in kept
            if specs[job.id].first_event is None
        }
        unlist_unread = cache(lambda: self._unlist_unread(record, unread))

        def send(job: Succeeded) -> None:
            self._send(request, job, input_.given(specs[job.id]), read[job.id])
            if unread.get(job.id):
                unlist_unread()

        self._report_rules(record)
        return self._each(record, request, kept, send)

    def _unlist_unread(self, record: Record, unread: Mapping[str, list[str]]) -> None:
        """Upload the runtime files again without the unread files.

        `crab report` counts a file as processed if the runtime files list it for a finished job.
        """
        artifacts = self.services.artifacts.of(record.name)
        merged = {**unread_files(record, artifacts), **unread}
        stored = artifacts.save({job_id: files for job_id, files in merged.items() if files})
        record = self.services.store.update(
            record.name, lambda record: replace(record, artifacts={**record.artifacts, UNREAD: stored})
        )
        upload_runtime_files(self.services, record, artifacts)

    def _report_rules(self, record: Record) -> None:
        """Tell crabserver the Rucio rules of the task's outputs.

        `crab status` only displays them, so no job waits if this fails.
        """
        rules = {container: noted.rule for container, noted in noted_rules(self.services, record).items()}
        transfer = next((container for container in rules if "_TRANSFER." in container), None)
        if transfer is None:
            return
        moving = rules.pop(transfer)
        with suppress(UnclearServerError, Outage, Rejected):
            clients_of(self.services).rest.post(
                "task",
                "addrucioasoinfo",
                record.name,
                transfercontainer=transfer,
                transferrule=moving,
                publishrule=rules.get(re.sub(r"_TRANSFER\.\w+/USER$", "/USER", transfer), moving),
                multipubrulejson=json.dumps(rules),
            )

    def _send(self, request: TaskRequest, job: Succeeded, given: work.Work, read: work.Work) -> None:
        """Send a job's rows. All are built before the first is sent, because a sent row cannot be
        corrected."""
        inputs = file_rows.inputs_of(job, given, read)
        rows = [file_rows.input_row(request, job.id, file) for file in inputs]
        rows += [
            file_rows.output_row(request, job.id, file, outputs.dataset_of(request, file))
            for file in job.report.outputs
        ]
        for row in rows:
            clients_of(self.services).rest.write("PUT", "filemetadata", row)


class Publication(_ToCrabserver):
    """Hands EDM files to the Publisher. It runs after FileRecords: the Publisher fails unrecorded files."""

    order = 70

    def applies(self, request: TaskRequest) -> bool:
        wanted = request.output.publish and request.output.transfer_outputs
        return super().applies(request) and wanted and bool(request.payload.edm_output_files)

    def deliver(self, record: Record, request: TaskRequest, jobs: Sequence[Succeeded]) -> Outcomes:
        named: set[str | None] = set()

        def send(job: Succeeded) -> None:
            for file in (file for file in job.report.outputs if file.kind is FileKind.EDM):
                if (dataset := outputs.dataset_of(request, file)) not in named:
                    rest.post("task", "addoutputdatasets", request.name, outputdatasets=str(dataset))
                    named.add(dataset)
                self._offer(request, job, file)

        rest = clients_of(self.services).rest
        return self._each(record, request, jobs, send)

    def _offer(self, request: TaskRequest, job: Succeeded, file: OutputFile) -> None:
        """Add a file's transfer row, and mark it as done.

        Any Publisher would take a transferred file that has no `asoworker`, so one call sets both that and
        DONE.
        """
        rest, site = clients_of(self.services).rest, str(request.output.destination)
        # The Publisher computes the same id from source_lfn.
        key = hashlib.sha224(file.lfn.encode()).hexdigest()
        with suppress(Duplicate):
            rest.write(
                "PUT",
                "fileusertransfers",
                {
                    "id": key,
                    "username": request.user.name,
                    "taskname": request.name,
                    "job_id": job.id,
                    "job_retry_count": job.attempt.retry,
                    "type": "output",
                    "filesize": file.size,
                    "source": site,
                    "source_lfn": file.lfn,
                    "destination": site,
                    "destination_lfn": file.lfn,
                    "start_time": int(clock.now()),
                    "publish": 1,
                    "transfer_state": "NEW",
                    "publication_state": "NEW",
                },
            )
        done = {"asoworker": PUBLISHER, "list_of_ids": key, "list_of_transfer_state": "DONE"}
        rest.write("POST", "filetransfers", {"subresource": "updateTransfers", **done})
