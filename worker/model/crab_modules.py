"""Installs stand-ins for the modules of CRAB's client, and has the one for its class LumiList.

A crabConfig.py may run in the Python 2.7 of an old release. So this file imports nothing of ours.
"""

import json
import sys
import types
from bisect import bisect_right

MYPY = False
if MYPY:
    from typing import Any, Callable, Iterable, Sequence

    Compact = dict[str, list[list[int]]]

_OWNERS = ("CRABClient.LumiList", "WMCore.DataStructs.LumiList")
_WHOLE_RUN = [1, 0xFFFFFFF]


def _tidy(ranges):
    # type: (Iterable[Sequence[int]]) -> list[list[int]]
    merged = []  # type: list[list[int]]
    for first, last in sorted(map(list, ranges)):
        if merged and first <= merged[-1][1] + 1:
            merged[-1][1] = max(last, merged[-1][1])
        else:
            merged.append([first, last])
    return merged


def _has(ranges, lumi):
    # type: (list[list[int]], int) -> bool
    index = bisect_right(ranges, [lumi + 1])
    return index > 0 and lumi <= ranges[index - 1][1]


class LumiList(object):
    def __init__(self, filename=None, lumis=None, runsAndLumis=None, runs=None, compactList=None, url=None):
        # type: (Any, Any, Any, Any, Any, Any) -> None
        if url:
            raise ValueError("This LumiList reads no URL. Download %s, and give its filename." % url)
        ranges = {}  # type: Compact
        if filename:
            with open(filename, "rb") as file:
                ranges = json.loads(file.read().decode("utf-8-sig"))
        tables = runsAndLumis if isinstance(runsAndLumis, list) else [runsAndLumis or {}]
        singles = [(run, lumi) for table in tables for run in table for lumi in table[run]]
        seen = set()
        self.duplicates = {}  # type: dict[str, list[int]]
        for run, lumi in ((str(run), int(lumi)) for run, lumi in list(lumis or ()) + singles):
            if (run, lumi) in seen:
                self.duplicates.setdefault(run, []).append(lumi)
            seen.add((run, lumi))
            ranges.setdefault(run, []).append([lumi, lumi])
        ranges.update((str(run), [_WHOLE_RUN]) for run in runs or ())
        ranges.update((str(run), pairs) for run, pairs in (compactList or {}).items())
        self.compactList = dict((str(run), _tidy(pairs)) for run, pairs in ranges.items() if pairs)

    def _combined(self, other, keep):
        # type: (LumiList, Callable[[bool, bool], bool]) -> LumiList
        """Cut each run wherever a range begins or ends, and decide for each piece."""
        kept = {}
        for run in set(self.compactList) | set(other.compactList):
            ours, theirs = self.compactList.get(run, []), other.compactList.get(run, [])
            cuts = sorted(set(cut for first, last in ours + theirs for cut in (first, last + 1)))
            pieces = [[cuts[index], end - 1] for index, end in enumerate(cuts[1:])]
            kept[run] = [piece for piece in pieces if keep(_has(ours, piece[0]), _has(theirs, piece[0]))]
        return LumiList(compactList=kept)

    def __sub__(self, other):
        # type: (LumiList) -> LumiList
        return self._combined(other, lambda ours, theirs: ours and not theirs)

    def __and__(self, other):
        # type: (LumiList) -> LumiList
        return self._combined(other, lambda ours, theirs: ours and theirs)

    def __or__(self, other):
        # type: (LumiList) -> LumiList
        return self._combined(other, lambda ours, theirs: ours or theirs)

    __add__ = __or__

    def __len__(self):
        # type: () -> int
        return len(self.compactList)

    def __str__(self):
        # type: () -> str
        return json.dumps(self.compactList, sort_keys=True).replace("]],", "]],\n")

    def contains(self, run, lumiSection=None):
        # type: (Any, Any) -> bool
        if isinstance(run, (tuple, list)):
            run, lumiSection = run
        ranges = self.compactList.get(str(run), [])
        return bool(ranges) if lumiSection is None else _has(ranges, lumiSection)

    __contains__ = contains

    def filterLumis(self, lumiList):
        # type: (Iterable[Sequence[int]]) -> list[tuple[int, int]]
        return [(run, lumi) for run, lumi in lumiList if self.contains(run, lumi)]

    def getCompactList(self):
        # type: () -> Compact
        return self.compactList

    def getDuplicates(self):
        # type: () -> LumiList
        return LumiList(runsAndLumis=self.duplicates)

    def getRuns(self):
        # type: () -> list[str]
        return sorted(self.compactList)

    def _ranges(self):
        # type: () -> list[tuple[int, int, int]]
        compact = self.compactList
        return sorted((int(run), first, last) for run in compact for first, last in compact[run])

    def getLumis(self):
        # type: () -> list[tuple[int, int]]
        return [(run, lumi) for run, first, last in self._ranges() for lumi in range(first, last + 1)]

    def getCMSSWString(self):
        # type: () -> str
        return ",".join(
            "%d:%d" % (run, first) + ("-%d:%d" % (run, last) if last > first else "")
            for run, first, last in self._ranges()
        )

    def writeJSON(self, fileName):
        # type: (str) -> None
        with open(fileName, "w") as file:
            file.write("%s\n" % self)

    def removeRuns(self, runList):
        # type: (Iterable[object]) -> None
        for run in list(runList):
            self.compactList.pop(str(run), None)

    def selectRuns(self, runList):
        # type: (Iterable[object]) -> None
        self.removeRuns(set(self.compactList) - set(map(str, runList)))


def install(modules):
    # type: (dict[str, dict[str, Any]]) -> None
    """Make each of `modules` importable with its members, and LumiList too. A real FWCore is kept."""
    wanted = dict((name, {"LumiList": LumiList}) for name in _OWNERS)
    try:
        __import__("FWCore")
    except ImportError:
        wanted["FWCore.PythonUtilities.LumiList"] = {"LumiList": LumiList}
    wanted.update(modules)
    packages = set(name.rsplit(".", cut)[0] for name in wanted for cut in (0, 1, 2))
    for name in sorted(packages):
        sys.modules[name] = module = types.ModuleType(name)
        vars(module).update(wanted.get(name, {}), __path__=[])
        above, _, last = name.rpartition(".")
        if above:
            setattr(sys.modules[above], last, module)
