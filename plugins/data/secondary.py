"""Finds the files of a secondary dataset that hold the same lumis as a primary file."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate
from operator import itemgetter

from worker.api import DataFile, LumiRanges


class LumiIndex:
    """Finds the files of a secondary dataset that hold given lumis."""

    def __init__(self, files: Iterable[DataFile]) -> None:
        self._pieces: dict[int, list[tuple[int, int, str]]] = {}
        for file in files:
            for run, ranges in file.lumis.items():
                self._pieces.setdefault(run, []).extend((first, last, file.lfn) for first, last in ranges)
        for pieces in self._pieces.values():
            pieces.sort()
        # Ranges may overlap, so their ends are not sorted. The running maximum is, and can be bisected.
        self._reach = {
            run: list(accumulate(map(itemgetter(1), pieces), max)) for run, pieces in self._pieces.items()
        }

    def files_with(self, lumis: LumiRanges) -> tuple[str, ...]:
        names: set[str] = set()
        for run in lumis.keys() & self._pieces.keys():
            pieces = self._pieces[run]
            for first, last in lumis[run]:
                start = bisect_left(self._reach[run], first)
                stop = bisect_right(pieces, last, key=itemgetter(0))
                names.update(name for _, end, name in pieces[start:stop] if end >= first)
        return tuple(sorted(names))
