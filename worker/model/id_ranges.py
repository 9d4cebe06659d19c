"""Sets of job ids as short text, such as "1:40,45", so that a record can hold them."""

from collections.abc import Iterable
from itertools import groupby

from worker.model.jobs import job_order


def as_ranges(ids: Iterable[str]) -> str:
    ranges = []
    numbered = enumerate(sorted(ids, key=job_order))
    for _, run in groupby(numbered, lambda item: _run_of(*item)):
        first, *rest = (job_id for _, job_id in run)
        ranges.append(f"{first}:{rest[-1].rpartition('-')[2]}" if rest else first)
    return ",".join(ranges)


def _run_of(index: int, job_id: str) -> object:
    stage, _, number = job_id.rpartition("-")
    return job_id if number.startswith("0") else (stage, int(number) - index)


def from_ranges(text: str) -> set[str]:
    """Return the job ids in a text such as "1:40,45", the form in which a record holds them."""
    ids = set()
    for part in filter(None, text.split(",")):
        first, _, last = part.partition(":")
        stage, dash, number = first.rpartition("-")
        ids.add(first)
        ids.update(f"{stage}{dash}{later}" for later in range(int(number) + 1, int(last or 0) + 1))
    return ids
