"""Lumis whose events are spread over several files. One job gets such a lumi, and all of those files."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter

from worker.api import DataFile, LumiRanges
from worker.api import lumis as lumi_sets

_first, _last = itemgetter(0), itemgetter(1)


class SharedLumis:
    """Handles lumis whose events are spread over several files. One job gets such a lumi and all those files.

    Each lumi counts for the first file that claims it. The later files are added to that file's job.
    """

    def __init__(self, lumis_of_files: Iterable[LumiRanges]) -> None:
        by_run: LumiRanges = defaultdict(list)
        for lumis in lumis_of_files:
            for run, ranges in lumis.items():
                by_run[run].extend(ranges)
        # Cut each run wherever a range starts or ends. The lumis between two cuts are in the same files.
        self._cuts = {
            run: sorted({edge for first, last in ranges for edge in (first, last + 1)})
            for run, ranges in by_run.items()
            if _any_overlap(ranges)
        }
        self._claimed: set[tuple[int, int]] = set()
        self._late: list[tuple[DataFile, int, lumi_sets.Range]] = []

    def __bool__(self) -> bool:
        return bool(self._cuts)

    def claim(self, file: DataFile, lumis: LumiRanges) -> LumiRanges:
        """Return those of a file's `lumis` that no file has claimed before."""
        fresh = {
            run: self._claim_run(file, run, ranges) if run in self._cuts else ranges
            for run, ranges in lumis.items()
        }
        return {run: ranges for run, ranges in fresh.items() if ranges}

    def _claim_run(self, file: DataFile, run: int, ranges: list[lumi_sets.Range]) -> list[lumi_sets.Range]:
        cuts, fresh = self._cuts[run], []
        for first, last in ranges:
            for index in range(bisect_left(cuts, first), bisect_right(cuts, last)):
                piece = (cuts[index], cuts[index + 1] - 1)
                if (run, index) in self._claimed:
                    self._late.append((file, run, piece))
                else:
                    self._claimed.add((run, index))
                    fresh.append(piece)
        return lumi_sets.tidy(fresh)

    def further_files(self, lumis_of_jobs: Sequence[LumiRanges]) -> Iterator[tuple[int, DataFile]]:
        """Yield (job index, file) for each file that holds part of a lumi which another file has claimed."""
        owners: dict[int, list[tuple[int, int, int]]] = {run: [] for run in self._cuts}
        for job, lumis in enumerate(lumis_of_jobs):
            for run in lumis.keys() & owners.keys():
                owners[run] += [(first, last, job) for first, last in lumis[run]]
        for pieces in owners.values():
            pieces.sort()
        for file, run, (first, last) in self._late:
            pieces = owners[run]
            start, stop = bisect_left(pieces, first, key=_last), bisect_right(pieces, last, key=_first)
            for _, _, job in pieces[start:stop]:
                yield job, file


def _any_overlap(ranges: list[lumi_sets.Range]) -> bool:
    ranges.sort(key=_first)
    end = -1
    for first, last in ranges:
        if first <= end:
            return True
        end = last
    return False
