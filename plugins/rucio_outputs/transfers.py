"""Advances the transfers of a batch of jobs, and deletes their temporary files once they have arrived.

Their progress is read from the replicas of each job's files in Rucio. The rule's state does not tell: a rule
is OK while it is empty, and until Rucio has noticed new files.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import httpx

from plugins.data.rules import Rule
from plugins.data.web import ErrorReply, for_each, one_line
from plugins.rucio_outputs import catalogue, names
from plugins.rucio_outputs.catalogue import OutputRules, RucioFileState, Session
from worker.api import (
    FileKind,
    Lost,
    OutputFile,
    Pending,
    Retry,
    Succeeded,
    TaskRequest,
    get_logger,
    outputs,
)

Verdicts = dict[str, Pending | Lost]

RESUBMIT = "Resubmit the job to make its files again."
_AVAILABLE = "AVAILABLE"
_MAY_SERVE = (_AVAILABLE, "TEMPORARY_UNAVAILABLE")
_STOPPED_RULE_STATES = ("STUCK", "SUSPENDED")

_DELETES_AT_ONCE = 8
_DELETE_TIMEOUT_S = 20
_MAX_REDIRECTS = 5


class Batch:
    """Jobs of one round whose files go into the same Rucio container."""

    def __init__(
        self, session: Session, rules: OutputRules, request: TaskRequest, container: str, round_: int
    ):
        self._session, self._rules, self._request = session, rules, request
        self._container, self._round = container, round_
        self._destination = str(request.output.destination)
        self._temporary = outputs.temporary_folder(request)

    def advance(self, jobs: Sequence[Succeeded]) -> Verdicts:
        known = catalogue.known_files(self._session, (f.lfn for job in jobs for f in job.report.outputs))
        verdicts: Verdicts = {job.id: lost for job in jobs if (lost := loss(job.report.outputs, known))}
        sound = [job for job in jobs if job.id not in verdicts]
        arrived = {job.id: job for job in sound if has_arrived(job.report.outputs, known, self._destination)}
        rule = self._rules.of(self._container, self._round)
        if waiting := [job for job in sound if job.id not in arrived]:
            verdicts |= self._send(waiting, known, rule)
        if arrived:
            self._finish(list(arrived.values()))
        return verdicts

    def withdraw(self, jobs: Iterable[Succeeded]) -> None:
        """Detach the files of lost jobs from their blocks, so that a rerun's files do not double them."""
        self._detach(file.lfn for job in jobs for file in job.report.outputs)

    def _send(self, jobs: list[Succeeded], known: dict[str, RucioFileState], rule: Rule | None) -> Verdicts:
        if rule is None:
            gone = Lost(f"The Rucio rule for {self._container} has been deleted. {RESUBMIT}")
            return {job.id: gone for job in jobs}
        verdicts = self._register(
            [job for job in jobs if any(f.lfn not in known for f in job.report.outputs)]
        )
        registered = [job for job in jobs if job.id not in verdicts]
        # If Rucio lists a replica at the destination, in any state, the file is already attached.
        self._attach_for_transfer(
            job
            for job in registered
            if not all(
                f.lfn in known and self._destination in known[f.lfn].states for f in job.report.outputs
            )
        )
        return verdicts | {job.id: pending(job.report.outputs, known, rule) for job in registered}

    def _register(self, jobs: list[Succeeded]) -> Verdicts:
        """Register the jobs' files site by site, so that an error at one site does not delay the others."""
        verdicts: Verdicts = {}
        self._detach(self._earlier_files(jobs))
        for site, theirs in _by_site(jobs).items():
            try:
                catalogue.add_copies(self._session, site, self._with_urls(site, theirs))
            except (ErrorReply, Retry) as error:
                verdict: Pending | Lost = Pending(f"The files at {site} are not yet registered. {error}")
                if isinstance(error, ErrorReply) and error.kind == "RSENotFound":
                    verdict = Lost(
                        f"Rucio cannot fetch files from the temporary storage of {site}. Resubmit the job "
                        "with the site where it ran on its blacklist."
                    )
                verdicts |= {job.id: verdict for job in theirs}
        return verdicts

    def _finish(self, jobs: list[Succeeded]) -> None:
        task = self._request.name
        containers: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for job in jobs:
            for file in job.report.outputs:
                if container := names.publish_container(self._request, job.id, file):
                    containers[container][names.block(container, task, self._round, job.id)].append(file.lfn)
        for container, blocks in containers.items():
            self._rules.of(container, self._round)
            catalogue.attach(self._session, container, blocks)
        for site, theirs in _by_site(jobs).items():
            with suppress(ErrorReply, Retry):
                remove_files(self._session.http, site, [url for _, url in self._with_urls(site, theirs)])

    def _attach_for_transfer(self, jobs: Iterable[Succeeded]) -> None:
        blocks, container = defaultdict(list), self._container
        for job in jobs:
            files = job.report.outputs
            block = names.block(container, self._request.name, self._round, job.id, len(files))
            for file in files:
                blocks[container + names.LOGS if file.kind is FileKind.LOG else block].append(file.lfn)
        catalogue.attach(self._session, container, blocks)

    def _earlier_files(self, jobs: list[Succeeded]) -> set[str]:
        """Return the LFNs that these jobs may have registered in earlier rounds.

        An output may continue in numbered files. Only Rucio knows how many, so we ask for each number in
        turn, until it knows none.
        """
        runs = [(self._request, job.id, round_) for job in jobs for round_ in range(self._round)]
        earlier = {lfn for run in runs for lfn in names.final_lfns(*run)}
        for number in itertools.count(1):
            further = {lfn for run in runs for lfn in names.further_lfns(*run, number)}
            if not catalogue.known_files(self._session, further):
                break
            earlier |= further
        return earlier - {file.lfn for job in jobs for file in job.report.outputs}

    def _detach(self, lfns: Iterable[str]) -> None:
        """Detach the files from this task's blocks. Other blocks that hold them are left alone."""
        blocks = defaultdict(list)
        for file in catalogue.known_files(self._session, lfns, parents=True).values():
            for scope, _, parent in (name.partition(":") for name in file.parents):
                if scope == self._session.scope and names.is_block_of(parent, self._request.name):
                    blocks[parent].append(file.name)
        for block, files in blocks.items():
            catalogue.detach(self._session, block, files)

    def _with_urls(self, site: str, jobs: list[Succeeded]) -> list[tuple[OutputFile, str]]:
        url = catalogue.temporary_url(self._session, site, self._temporary)
        files = (file for job in jobs for file in job.report.outputs)
        return [(file, url + str(file.temporary_lfn).removeprefix(self._temporary)) for file in files]


def _by_site(jobs: Iterable[Succeeded]) -> dict[str, list[Succeeded]]:
    grouped = defaultdict(list)
    for job in jobs:
        grouped[job.report.outputs[0].site].append(job)
    return grouped


def has_arrived(files: Sequence[OutputFile], known: Mapping[str, RucioFileState], destination: str) -> bool:
    return all(file.lfn in known and known[file.lfn].states.get(destination) == _AVAILABLE for file in files)


def loss(files: Sequence[OutputFile], known: Mapping[str, RucioFileState]) -> Lost | None:
    for file in files:
        if (entry := known.get(file.lfn)) is None:
            continue
        if (entry.bytes, entry.adler32) != (file.size, file.adler32):
            return Lost(f"Rucio already has another file under the name {file.lfn}. {RESUBMIT}")
        if not any(state in _MAY_SERVE for state in entry.states.values()):
            return Lost(f"Rucio has no good copy of {file.lfn} left, at {file.site} or elsewhere. {RESUBMIT}")
    return None


def pending(files: Sequence[OutputFile], known: Mapping[str, RucioFileState], rule: Rule) -> Pending:
    """Say why a job waits. The note names no file, so that `status` can group jobs by their note."""
    destination = rule.rse_expression
    way = f"from {files[0].site} to {destination}"
    states = {known[file.lfn].states.get(destination) if file.lfn in known else None for file in files}
    states.discard(_AVAILABLE)
    # If the destination has no replica of a file yet, that file is stuck whenever the rule is.
    if states - {None, "COPYING"} or (None in states and rule.state in _STOPPED_RULE_STATES):
        why = one_line(rule.error or "Rucio gives no reason")
        remedy = (
            f"Delete rules that you no longer need at {destination}, or ask for more quota."
            if "quota" in why.lower()
            else "If this lasts, show the rule to the sites' admins."
        )
        retry = "Rucio has given up trying." if rule.state == "SUSPENDED" else "Rucio will try again."
        return Pending(f"The transfer {way} is stuck (rule {rule.id}): {why}. {retry} {remedy}", failing=True)
    if None in states:
        return Pending(f"Rucio has yet to start the transfer {way} (rule {rule.id}).")
    return Pending(f"Rucio is copying the files {way} (rule {rule.id}).")


def remove_files(http: httpx.Client, site: str, urls: Sequence[str]) -> None:
    """Delete temporary files after their transfer. A failure is only logged, since sites purge /store/temp.

    It stops at the first failure, so that a site which is down costs one timeout.
    """
    try:
        for_each(lambda url: _remove(http, re.sub("^dav", "http", url)), urls, _DELETES_AT_ONCE)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # Log only the error's type, because its text may quote a signed URL.
        get_logger().warning(f"Temporary files are left at {site}: {type(error).__name__}")


def _remove(http: httpx.Client, url: str) -> None:
    for _ in range(_MAX_REDIRECTS):
        reply = http.delete(url, timeout=_DELETE_TIMEOUT_S)
        if not reply.has_redirect_location:
            break
        url = str(reply.url.join(reply.headers["Location"]))  # httpx would follow a 302 with a GET
    if reply.status_code != 404:
        reply.raise_for_status()
