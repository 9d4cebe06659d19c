"""A job's log: from its result, or from the execute node while it runs."""

import codecs
import re
import time
from collections.abc import Callable, Iterator
from io import BytesIO
from itertools import islice

from worker.errors import Fail, Retry
from worker.model.history import JobHistory
from worker.model.jobs import Attempt, JobState, job_order
from worker.services import Services
from worker.store.results import LOGS, MAIN_LOG, Chunks, DamagedResult, files_in, result_files
from worker.store.task_jobs import history_of

MAX_MB = 10
FOLLOW_INTERVAL_S = 2
_GOES_ON = b"\n== These are the log's first %d MB. After the job, `getlog --out` writes it all\n" % MAX_MB
_HEADING = re.compile(rb"\n== The result of job (\d{1,18}(?:-\d{1,18})?)\n")
_LEFT_OUT = re.compile(rb"\n== (\d{1,18}) bytes of output are left out here\n")


def job_log(services: Services, name: str, job: JobHistory) -> str:
    """Return the latest attempt's log. Raises Fail if it is lost, and Retry if it cannot be read yet."""
    if job.state is JobState.RUNNING:
        return _running_log(services, name, job).decode(errors="replace")
    return attempt_log(services, name, job, job.last_attempt) if job.last_attempt else ""


def attempt_log(services: Services, name: str, job: JobHistory, attempt: Attempt) -> str:
    if "result" in attempt.awaited:
        raise Retry(f"The log of job {job.id} has yet to be copied from its schedd.")
    return _stored_log(services, name, job, attempt).decode(errors="replace")


def damage_of(attempt: Attempt, error: DamagedResult) -> str:
    return f"what {attempt.condor_id} sent back is damaged or lost: {error}"


def _stored_log(services: Services, name: str, job: JobHistory, attempt: Attempt) -> bytes:
    try:
        return _main_log(result_files(services.artifacts.of(name), attempt.result, LOGS))
    except DamagedResult as error:
        raise Fail(f"Job {job.id}: {damage_of(attempt, error)}") from None


def _running_log(services: Services, name: str, job: JobHistory) -> bytes:
    """The wrapper keeps its result archive up to date while the job runs, and condor_tail can read it."""
    schedd, condor_id = job.round.schedd, job.node.condor_id
    if not (schedd and condor_id):
        return b""
    try:
        packed = services.condor.peek(schedd, condor_id, ".zip", MAX_MB << 20)
        return _main_log(files_in(BytesIO(_own_part(packed, job)), LOGS))
    except DamagedResult:
        raise Retry(f"The log of job {job.id} cannot be read just now: it is being packed.") from None
    except Retry as error:
        raise Retry(f"The log of job {job.id} cannot be read while it runs: {error}") from None


def _own_part(packed: bytes, job: JobHistory) -> bytes:
    """Return a job's result. The jobs of a pack share a file, in which each has a heading."""
    _, *parts = _HEADING.split(packed)
    if not parts or job.node.asked.per_slot == 1:
        return packed
    if job.id.encode() in (by_job := dict(zip(parts[::2], parts[1::2], strict=True))):
        return by_job[job.id.encode()]
    why = "it has not begun" if job_order(job.id) > job_order(parts[-2].decode()) else "it has ended"
    raise Retry(f"{why}, and its slot is at job {parts[-2].decode()}. The log comes when the slot ends.")


def _main_log(files: Iterator[tuple[str, Chunks]]) -> bytes:
    """The job made its archive, which may unpack to any size."""
    read = [chunk for name, chunks in files if name == MAIN_LOG for chunk in islice(chunks, MAX_MB + 1)]
    return b"".join(read[:MAX_MB]) + _GOES_ON * (len(read) > MAX_MB)


def unseen(log: bytes, seen: int) -> tuple[bytes, int]:
    """Return what the job wrote after its first `seen` bytes, and how many it has written in all.

    The wrapper cuts the middle out of a long log. A quarter of what is left comes before the cut.
    """
    gaps = (gap for gap in _LEFT_OUT.finditer(log) if gap.start() == (len(log) - len(gap[0])) // 4)
    gap = next(gaps, None)
    if gap is None:
        return log[seen:], max(seen, len(log))
    head, tail = log[: gap.start()], log[gap.end() :]
    tail_at = len(head) + int(gap[1])
    missed = tail_at - max(seen, len(head))
    note = b"\n== %d bytes of output are left out here\n" % missed if missed > 0 else b""
    return head[seen:] + note + tail[max(seen - tail_at, 0) :], max(seen, tail_at + len(tail))


def follow_log(
    services: Services, name: str, job_id: str, warn: Callable[[str], None], between_polls: Callable[[], None]
) -> Iterator[str]:
    """Yield the log as it grows, through the attempts of its round, until the job has ended."""
    return codecs.iterdecode(_pieces(services, name, job_id, warn, between_polls), "utf-8", "replace")


def _pieces(
    services: Services, name: str, job_id: str, warn: Callable[[str], None], between_polls: Callable[[], None]
) -> Iterator[bytes]:
    seen: dict[str, int] = {}
    done: set[str] | None = None
    while True:
        record = services.store.require(name)
        if not (job := history_of(services.store, record, job_id)):
            raise Fail(f"The task no longer has a job {job_id}.")
        attempts = job.attempts
        if done is None:
            earlier = attempts if job.state is JobState.RUNNING else attempts[:-1]
            done = {attempt.condor_id for attempt in earlier}
        for attempt in attempts:
            if attempt.result and attempt.condor_id not in done:
                done.add(attempt.condor_id)
                yield unseen(_stored_log(services, name, job, attempt), seen.get(attempt.condor_id, 0))[0]
        # A result reaches the store a little after its job has ended.
        if (job.state.final or job.has_succeeded or record.ended) and not job.node.uncollected:
            return
        if job.state is JobState.RUNNING and (condor_id := job.node.condor_id) and condor_id not in done:
            try:
                piece, seen[condor_id] = unseen(_running_log(services, name, job), seen.get(condor_id, 0))
                yield piece
            except Retry as error:
                if condor_id not in seen:  # otherwise it has just ended
                    seen[condor_id] = 0
                    warn(f"{error} Trying again. At the latest, the log is printed when the job ends.")
        time.sleep(FOLLOW_INTERVAL_S)
        between_polls()
