"""Sets of lumi sections, kept as ranges and never expanded, and the forms in which users give them.

Ranges are *tidy* when they are sorted, and neither overlap nor touch. Every function here returns tidy ones.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from operator import itemgetter

from worker.errors import Refuse, quoted
from worker.model.base import LumiRanges

Range = tuple[int, int]
"""(first, last), both included."""

MAX_NUMBER = 2**32 - 1
"""The highest number of a run or a lumi."""
MAX_RANGES = 1_000_000
"""The most ranges in one comma-separated text."""
WHOLE_RUN = (1, 0xFFFFFFF)
"""How CRAB spells all lumis of a run."""
EVENTS_PER_LUMI = 100
"""The events in each generated lumi, unless the task says otherwise."""

_MASK_EXAMPLE = '{"380001": [[1, 120], [135, 135]]}'
_first = itemgetter(0)


def ranges_of(numbers: Collection[int]) -> list[Range]:
    """Return single numbers, in any order, as ranges."""
    if not numbers:
        return []
    ranges = []
    rest = iter(numbers)
    first = last = next(rest)
    for number in rest:
        if number - last != 1:
            if number <= last:
                return ranges_of(sorted(set(numbers)))
            ranges.append((first, last))
            first = number
        last = number
    ranges.append((first, last))
    return ranges


def tidy(ranges: Iterable[Range]) -> list[Range]:
    """Return the ranges sorted, with those that overlap or touch merged."""
    merged: list[Range] = []
    end = -2
    for pair in sorted(ranges):
        if pair[0] - end > 1:
            merged.append(pair)
            end = pair[1]
        elif pair[1] > end:
            end = pair[1]
            merged[-1] = (merged[-1][0], end)
    return merged


def union(parts: Iterable[LumiRanges]) -> LumiRanges:
    """Return all lumis of `parts`, which need not be tidy, in order of run."""
    gathered: LumiRanges = {}
    for part in parts:
        for run, ranges in part.items():
            gathered.setdefault(run, []).extend(ranges)
    return {run: tidy(gathered[run]) for run in sorted(gathered) if gathered[run]}


def intersection(lumis: LumiRanges, other: LumiRanges) -> LumiRanges:
    """Return the lumis that are in both, which must be tidy. The time grows with the size of the first."""
    common = {}
    for run, ranges in lumis.items():
        allowed = other.get(run)
        if not allowed:
            continue
        kept = []
        for pair in ranges:
            first, last = pair
            # The last allowed range that sorts before this one, or else the first.
            index = (bisect_right(allowed, pair) or 1) - 1
            low, high = allowed[index]
            if low <= first and last <= high:
                kept.append(pair)
                continue
            while low <= last:
                if high >= first:
                    kept.append((low if low > first else first, high if high < last else last))
                index += 1
                if index == len(allowed):
                    break
                low, high = allowed[index]
        if kept:
            common[run] = kept
    return common


def difference(lumis: LumiRanges, other: LumiRanges, highest: int = MAX_NUMBER) -> LumiRanges:
    """Return the lumis that are not in `other`. Both must be tidy."""
    return intersection(lumis, {run: _gaps(other.get(run, []), highest) for run in lumis})


def overlap(parts: Iterable[LumiRanges]) -> LumiRanges:
    """Return the lumis that are in more than one of these tidy parts."""
    twice: LumiRanges = {}
    reached: dict[int, int] = {}
    pairs = ((run, pair) for part in parts for run, ranges in part.items() for pair in ranges)
    for run, (first, last) in sorted(pairs):
        end = reached.get(run, -1)
        if first <= end:
            twice.setdefault(run, []).append((first, min(last, end)))
        reached[run] = max(end, last)
    return union([twice])


def _gaps(ranges: list[Range], highest: int) -> list[Range]:
    starts = [0, *(last + 1 for _, last in ranges)]
    ends = [*(first - 1 for first, _ in ranges), highest]
    return [(start, end) for start, end in zip(starts, ends, strict=True) if start <= end]


def count(lumis: LumiRanges) -> int:
    """Return the number of lumis. The ranges must not overlap."""
    total = 0
    for ranges in lumis.values():
        for first, last in ranges:
            total += last - first + 1
    return total


def spell(ranges: Sequence[Range], limit: int = 6) -> str:
    """Return ranges for a message, such as "1-5, 9, ... 40-44"."""
    words = [f"{first}-{last}" if last > first else str(first) for first, last in ranges]
    return ", ".join(words if len(words) <= limit else [*words[: limit - 1], f"... {words[-1]}"]) or "none"


class Selection:
    """A lumi mask and run ranges together. With neither, every lumi is selected."""

    def __init__(self, mask: LumiRanges | None = None, run_ranges: Sequence[Range] = ()) -> None:
        self._runs = tidy(run_ranges)
        self.restricts = mask is not None or bool(run_ranges)
        self.mask = None if mask is None else union([self._in_run_ranges(mask)])

    def of(self, lumis: LumiRanges) -> LumiRanges:
        """Return the selected part of tidy `lumis`."""
        return self._in_run_ranges(lumis) if self.mask is None else intersection(lumis, self.mask)

    def runs(self) -> list[Range]:
        return self._runs if self.mask is None else ranges_of(self.mask)

    def _in_run_ranges(self, lumis: LumiRanges) -> LumiRanges:
        if not self._runs:
            return lumis
        return {
            run: ranges
            for run, ranges in lumis.items()
            if (after := bisect_right(self._runs, run, key=_first)) and run <= self._runs[after - 1][1]
        }


def parse_mask(text: str, what: str) -> LumiRanges:
    """Read a certification file. `what` names it in messages."""
    try:
        # As pairs, so that a run which is listed twice keeps both of its lists.
        runs = json.loads(text.removeprefix("\ufeff"), object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise Refuse(f"{what} is not valid JSON: {error}. A mask looks like {_MASK_EXAMPLE}.") from None
    if not isinstance(runs, tuple):
        raise Refuse(f"{what} must map each run to its lumi ranges, like {_MASK_EXAMPLE}.")
    return _mask(runs, what)


def mask_from_crabserver(runs: list[str], lumis: list[str]) -> LumiRanges | None:
    """Read the `runs` and `lumis` of tm_split_args, in which "1,120,135,135" is 1-120 and 135."""
    what = "The lumi mask in tm_split_args"
    if len(runs) != len(lumis):
        raise Refuse(f"{what} has {len(runs)} runs but {len(lumis)} lists of lumis.")
    if not runs:
        return None
    if sum(str(text).count(",") + 1 for text in lumis) > 2 * MAX_RANGES:
        raise Refuse(f"{what} is over the limit of {MAX_RANGES} ranges.")
    ends = (str(text).split(",") if text else [] for text in lumis)
    pairs = ([flat[index : index + 2] for index in range(0, len(flat), 2)] for flat in ends)
    return _mask(zip(runs, pairs, strict=True), what)


def parse_run_range(text: str) -> tuple[Range, ...]:
    """Read runs such as "193093-193999,198050"."""
    if text.count(",") >= MAX_RANGES:
        raise Refuse(f"runRange is over the limit of {MAX_RANGES} ranges.")
    ranges = []
    for part in filter(str.strip, text.split(",")):
        place = f"runRange {quoted(part.strip(), 40)}"
        ends = part.split("-")
        if len(ends) > 2:
            raise Refuse(f"{place} is neither a run nor a range such as 193093-193999.")
        ranges.append(_range([ends[0], ends[-1]], place))
    return tuple(tidy(ranges))


def _mask(runs: Iterable[tuple[object, object]], what: str) -> LumiRanges:
    mask: LumiRanges = {}
    for key, ranges in runs:
        run = _number(key, f"{what}, a run")
        place = f"{what}, run {run}"
        if not isinstance(ranges, list):
            raise Refuse(f"{place}: expected a list of ranges, such as [[1, 120], [135, 135]].")
        mask.setdefault(run, []).extend(_range(pair, place) for pair in ranges)
    if not any(mask.values()):
        raise Refuse(f"{what} selects no lumi. To process everything, give no mask.", "no_jobs")
    return union([mask])


def _range(pair: object, place: str) -> Range:
    if not isinstance(pair, list) or len(pair) != 2:
        raise Refuse(f"{place}: {pair!r:.40} is not a range. Each is a pair, as in [[1, 120], [135, 135]].")
    first, last = _number(pair[0], place), _number(pair[1], place)
    if first > last:
        raise Refuse(f"{place}: the range from {first} to {last} runs backwards.")
    return first, last


def _number(value: object, place: str) -> int:
    number = value
    digits = isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,12}\s*", value)
    if isinstance(value, str | float) and (digits or (isinstance(value, float) and value.is_integer())):
        number = int(value)
    if type(number) is not int or not 0 <= number <= MAX_NUMBER:
        raise Refuse(f"{place}: {value!r:.40} is not a whole number from 0 to {MAX_NUMBER}.")
    return number
