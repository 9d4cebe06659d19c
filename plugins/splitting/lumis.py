"""LumiBased and EventAwareLumiBased: jobs of whole lumis, each lumi in exactly one job.

The time taken grows with the number of files and ranges, not of lumis. How many lumis each file gives to
each job is plain arithmetic, so the jobs can be counted before any is made.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import ClassVar

import msgspec

from plugins.splitting.common import (
    inputs_of,
    plan_of,
    reachable,
    selected_lumis,
    site_groups,
    unit_limit,
    units_per_job,
)
from worker.api import (
    DataFile,
    Dataset,
    JobSpec,
    LumiRanges,
    Refuse,
    Split,
    SplittingAlgorithm,
    TaskRequest,
    check_job_count,
    in_bulk,
)
from worker.api import lumis as lumi_sets

SHARED_WARNING = "Some lumis are spread over several files. The job that has such a lumi reads all of them."
NO_EVENTS_WARNING = (
    "No selected file has any events, so Data.unitsPerJob limits nothing. "
    "If the counts are missing, use LumiBased splitting."
)

_EVENT = 2**60
"""The weight of one event. Weights are integers, so that their sums have no rounding errors."""
_ROUNDING_MARGIN = 2**30
"""More than the total weight that a task's lumis lose when their weights are rounded down to integers."""


class LumiBased(SplittingAlgorithm):
    by_events: ClassVar[bool] = False

    @in_bulk()
    def split(self, request: TaskRequest, dataset: Dataset) -> Split:
        data = request.data
        per_job = units_per_job(data, "events" if self.by_events else "lumis")
        sequence = LumiSequence(
            dataset, lumi_sets.Selection(data.lumi_mask, data.run_ranges), data.total_units, self.by_events
        )
        check_job_count(sequence.count_jobs(per_job), self.settings.limits.max_jobs_from(request.origin))
        return Split(plan_of(type(self).__name__, *sequence.jobs(per_job)), sequence.warnings)


class EventAwareLumiBased(LumiBased):
    by_events = True


class _Share(msgspec.Struct, gc=False):
    """What one file adds to the task: the first `size` of its `lumis`, each with this `weight`."""

    file: DataFile
    lumis: LumiRanges
    size: int
    weight: int
    events_per_lumi: float


class _Draft(msgspec.Struct, gc=False):
    """A job that is being filled."""

    files: list[DataFile]
    lumis: LumiRanges
    size: int
    events: float


class LumiSequence:
    """The selected lumis of a dataset, in the order in which jobs take them."""

    def __init__(
        self, dataset: Dataset, selection: lumi_sets.Selection, total_units: float, by_events: bool
    ) -> None:
        if not dataset.lumis_known:
            raise Refuse(
                "The lumis of userInputFiles and of Rucio containers are unknown: "
                'set Data.splitting = "FileBased" and unitsPerJob.'
            )
        files = reachable(dataset)
        self._secondary = dataset.secondary_lumis
        self._unit = _EVENT if by_events else 1
        if by_events:
            left = unit_limit(total_units, lambda: sum(file.events for file in files), "events")
            left = left and left * _EVENT - _ROUNDING_MARGIN
        else:
            left = unit_limit(
                total_units, lambda: sum(lumi_sets.count(file.lumis) for file in files), "lumis"
            )
        selected = selected_lumis(files, selection)
        self._shared = shared = SharedLumis(selected.values())
        self.warnings = [SHARED_WARNING] if shared else []
        if lumiless := sum(not file.lumis for file in files if file.events):
            self.warnings.append(f"Skipped {lumiless} file(s) without lumis.")
        if by_events and not any(file.events for file in files if file.lfn in selected):
            if left is not None:
                raise Refuse(
                    "Data.totalUnits counts events, and no selected file has any. "
                    "If the counts are missing, use LumiBased splitting.",
                    "no_jobs",
                )
            self.warnings.append(NO_EVENTS_WARNING)

        self._groups: list[list[_Share]] = []
        for group in site_groups(file for file in files if file.lfn in selected):
            shares = []
            for file in _in_lumi_order(group):
                lumis = shared.claim(file, selected[file.lfn]) if shared else selected[file.lfn]
                held = lumi_sets.count(file.lumis)
                size = held if lumis == file.lumis else lumi_sets.count(lumis)
                density = file.events / held
                weight = _lumi_weight(file.events, held) if by_events else 1
                if left is not None:
                    size = 0 if left <= 0 else min(size, -(-left // weight)) if weight else size
                    left -= size * weight
                if size:
                    shares.append(_Share(file, lumis, size, weight, density))
            self._groups.append(shares)

    def count_jobs(self, per_job: int) -> int:
        return sum(-(-(share.size - fits) // full) for share, fits, full in self._portions(per_job))

    def _portions(self, per_job: int) -> Iterator[tuple[_Share, int, int]]:
        """Yield each share, how many of its lumis fit into the current job, and how many fill a new job."""
        per_job *= self._unit
        for shares in self._groups:
            room = None
            for share in shares:
                size, weight = share.size, share.weight
                if not weight:
                    yield share, 0 if room is None else size, size
                    room = per_job if room is None else room
                    continue
                fits = min(size, room // weight) if room and room > 0 else 0
                full = per_job // weight or 1
                yield share, fits, full
                if room and fits == size:
                    room -= size * weight
                else:
                    room = per_job - ((size - fits - 1) % full + 1) * weight

    def jobs(self, per_job: int, prefix: str = "") -> tuple[list[JobSpec], list[int]]:
        """Return the jobs, and how many lumis each has."""
        drafts = self._drafts(per_job)
        if self._shared:
            for index, file in self._shared.further_files([draft.lumis for draft in drafts]):
                drafts[index].files.append(file)
        jobs = []
        for number, draft in enumerate(drafts, 1):
            names, parents, blocks = inputs_of(draft.files)
            if self._secondary:
                parents = tuple(
                    name for name in parents if lumi_sets.intersection(draft.lumis, self._secondary[name])
                )
            in_order = sorted(draft.lumis) == list(draft.lumis)
            jobs.append(
                JobSpec(
                    id=f"{prefix}{number}",
                    files=names,
                    parents=parents,
                    blocks=blocks,
                    lumis=draft.lumis if in_order else dict(sorted(draft.lumis.items())),
                    events=round(draft.events),
                    sites=draft.files[0].sites,
                )
            )
        return jobs, [draft.size for draft in drafts]

    def _drafts(self, per_job: int) -> list[_Draft]:
        drafts: list[_Draft] = []
        from_several_files = {}
        for share, wanted, full in self._portions(per_job):
            file, left, density = share.file, share.size, share.events_per_lumi
            # The last draft still takes `wanted` lumis of this file. `left` more go to new drafts.
            if wanted:
                draft = drafts[-1]
                draft.files.append(file)
                draft.size += wanted
                draft.events += wanted * density
                left -= wanted
            for run, ranges in share.lumis.items():
                taken = draft.lumis.setdefault(run, []) if wanted else []
                if taken:
                    from_several_files[id(taken)] = taken
                for pair in ranges:
                    first, last = pair
                    if last - first < wanted:
                        taken.append(pair)
                        wanted -= last - first + 1
                        continue
                    while first <= last and (wanted or left):
                        if not wanted:
                            wanted = full if full < left else left
                            left -= wanted
                            taken = []
                            draft = _Draft([file], {run: taken}, wanted, wanted * density)
                            drafts.append(draft)
                        end = last if last - first < wanted else first + wanted - 1
                        taken.append((first, end))
                        wanted -= end - first + 1
                        first = end + 1
        for ranges in from_several_files.values():
            ranges[:] = lumi_sets.tidy(ranges)
        return drafts


def _lumi_weight(events: int, lumis: int) -> int:
    """Return a file's mean events per lumi: rounded as WMCore does, unless that is off by over a quarter.

    Plain rounding would give the lumis of a tight skim a weight of 0, and one job would get them all.
    """
    rounded = round(events / lumis)
    if rounded > 2 or 4 * abs(rounded * lumis - events) <= events:
        return rounded * _EVENT
    return events * _EVENT // lumis


def _in_lumi_order(files: list[DataFile]) -> list[DataFile]:
    """Sort by the lowest run, then by that run's list of lumis, then by name."""
    by_start = {}
    for file in files:
        for run, ranges in file.lumis.items():
            by_start[run << 32 | ranges[0][0]] = file
            break
    if len(by_start) == len(files):
        return [by_start[start] for start in sorted(by_start)]
    return sorted(files, key=_as_list_of_lumis)


def _as_list_of_lumis(file: DataFile) -> tuple[int, list[tuple[int, int, int]], str]:
    """Return a sort key that orders files as their expanded lists of lumis would, without expanding them.

    If two ranges start at the same lumi, one that is the last of its list comes first. If both are followed
    by another range, the longer comes first.
    """
    run = min(file.lumis)
    *early, (start, end) = file.lumis[run]
    return run, [*((first, 1, -last) for first, last in early), (start, 0, end)], file.lfn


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
