"""Logs, as plain text."""

from collections import deque
from itertools import islice

from worker.errors import Fail, Refuse
from worker.model.history import job_histories
from worker.services import Services
from worker.store.results import LOGS, MAIN_LOG, Chunks, DamagedResult, result_files

# The job made its archive, which may unpack to any size.
_MAX_READ_MB = 200


def task_log(services: Services, name: str) -> str:
    if log := services.store.log(name):
        return log
    services.store.require(name)
    return "The task has no log: no step has run for it.\n"


def job_log(services: Services, name: str, job_id: str, number: str, lines: int | None) -> str:
    """Return the end of an attempt's log. Attempts count from 0 across rounds, as in `getlog --out`."""
    record = services.store.require(name)
    nodes = {r.number: services.store.jobs(name, r.number, [job_id]) for r in record.rounds}
    job = job_histories(record, nodes).get(job_id)
    attempts = job.attempts if job else []
    if number not in map(str, range(len(attempts))):
        raise Refuse(f"The task has no attempt {number[:20]} of a job {job_id[:20]}.")
    try:
        for member, chunks in result_files(services.artifacts.of(name), attempts[int(number)].result, LOGS):
            if member == MAIN_LOG:
                text = _end_of(chunks)
                return "\n".join(text.splitlines()[-lines:])[-20_000:] if lines else text
    except DamagedResult as error:
        raise Fail(f"What the job sent back is damaged: {error}") from None
    return "No log of this attempt has come back.\n"


def _end_of(chunks: Chunks) -> str:
    last = deque(enumerate(islice(chunks, _MAX_READ_MB)), maxlen=2)
    text = b"".join(chunk for _, chunk in last).decode(errors="replace")
    if last and last[0][0]:
        return f"[The first {last[0][0]} MB are left out. `taskworker getlog --out` has them.]\n{text}"
    return text
