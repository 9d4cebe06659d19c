"""Job ids as people type them, and large sets of ids that are never expanded."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import overload

from worker.errors import Refuse, quoted
from worker.model import lumis
from worker.model.base import LumiRanges
from worker.model.dataset import some_of
from worker.model.jobs import job_order
from worker.model.record import Record

_NOT_PADDED = 99

is_job_id = re.compile("(0-|[1-9][0-9]{0,19}-)?[0-9]{1,20}").fullmatch


def typed_ids(text: str, field: str, record: Record, known: Collection[str]) -> tuple[str, ...]:
    """Return the ids with ranges expanded. With Automatic splitting, 1-3 is no range but a tail job's id."""
    parts = re.findall(r"[^,\s]+", text)
    if not parts or not all(re.fullmatch(r"[0-9]{1,9}(-[0-9]{1,9})?", part) for part in parts):
        raise Refuse(f"{field} must be job ids or ranges with commas, such as 2,7-9; not {quoted(text)}.")
    ids: list[str] = []
    for part in parts:
        first, dash, last = part.partition("-")
        if dash and record.is_staged:
            ids.append(part)
        elif int(first) > int(last or first):
            raise Refuse(f"The range {part} in {field} ends before it begins.")
        elif str(int(last or first)) not in known:
            ids.append(last or first)
        else:
            ids += map(str, range(int(first), int(last or first) + 1))
    if not known and not record.ended:
        raise Refuse(f"The task is {record.status}, and has no jobs yet.")
    if unknown := {job_id for job_id in ids if job_id not in known}:
        no_ranges = " Automatic splitting has no ranges." * any("-" in job_id for job_id in unknown)
        raise Refuse(f"The task has no job {some_of(unknown)}.{no_ranges}")
    return tuple(dict.fromkeys(ids))


def for_a_command(ids: Iterable[str]) -> str:
    """Linux takes no argument above 128 kB. If there are more ids than fit, the next advice has the rest."""
    return ",".join(islice(ids, 10_000))


def _parts_of(job_id: str) -> tuple[int, int]:
    """Return an id's series and its number. A splitter may give an id such as 007, which is not 7."""
    (stage, number), digits = job_order(job_id), job_id.rpartition("-")[2]
    return 100 * stage + (len(digits) if digits[0] == "0" else _NOT_PADDED), number


def _id(series: int, number: int) -> str:
    stage, width = divmod(series, 100)
    digits = str(number) if width == _NOT_PADDED else str(number).zfill(width)
    return digits if stage == 1 else f"{stage // 2}-{digits}"


class IdSet(Sequence[str]):
    """Job ids in order. They are kept as lumis are, with their series in the place of the run."""

    def __init__(self, ranges: LumiRanges | None = None) -> None:
        self._ranges = ranges or {}
        self._index: tuple[list[int], list[tuple[int, int]]] | None = None

    @classmethod
    def of(cls, parts: Iterable[str]) -> "IdSet":
        """Each part is an id, or a range as `as_ranges` writes it."""
        ranges: LumiRanges = {}
        for part in filter(None, parts):
            first, _, last = part.partition(":")
            series, number = _parts_of(first)
            ranges.setdefault(series, []).append((number, int(last or number)))
        return cls(lumis.union([ranges]))

    @classmethod
    def of_ranges(cls, *texts: str) -> "IdSet":
        return cls.of(part for text in texts for part in text.split(","))

    def as_ranges(self) -> str:
        return ",".join(
            _id(series, first) + f":{last}" * (last > first)
            if series % 100 == _NOT_PADDED
            else ",".join(IdSet({series: [(first, last)]}))
            for series, pairs in self._ranges.items()
            for first, last in pairs
        )

    def __iter__(self) -> Iterator[str]:
        for series, pairs in self._ranges.items():
            yield from (_id(series, number) for first, last in pairs for number in range(first, last + 1))

    def __or__(self, other: "IdSet") -> "IdSet":
        return IdSet(lumis.union([self._ranges, other._ranges]))

    def __and__(self, other: "IdSet") -> "IdSet":
        return IdSet(lumis.intersection(self._ranges, other._ranges))

    def __sub__(self, other: "IdSet") -> "IdSet":
        return IdSet(lumis.difference(self._ranges, other._ranges, highest=10**20))

    def __contains__(self, job_id: object) -> bool:
        return bool(IdSet.of([str(job_id)]) & self)

    def __len__(self) -> int:
        return self._indexed()[0][-1]

    @overload
    def __getitem__(self, at: int) -> str: ...
    @overload
    def __getitem__(self, at: slice) -> list[str]: ...
    def __getitem__(self, at: int | slice) -> str | list[str]:
        if isinstance(at, slice):
            return [self[index] for index in range(len(self))[at]]
        (before, starts), at = self._indexed(), range(len(self))[at]
        run = bisect_right(before, at) - 1
        return _id(starts[run][0], starts[run][1] + at - before[run])

    def _indexed(self) -> tuple[list[int], list[tuple[int, int]]]:
        """For each range: how many ids come before it, and its first id."""
        if self._index is None:
            runs = [(stage, *pair) for stage, pairs in self._ranges.items() for pair in pairs]
            before = accumulate((last - first + 1 for _, first, last in runs), initial=0)
            self._index = list(before), [(stage, first) for stage, first, _ in runs]
        return self._index
