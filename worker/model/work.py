"""What a task selects, what each job is given, and what an attempt has read, all in one form.

Work is kept by file, because a lumi can be spread over several files of which only some are read.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from worker.model import lumis as lumi_sets
from worker.model.base import LumiRanges, replace
from worker.model.dataset import DataFile, Dataset
from worker.model.job_report import JobReport
from worker.model.jobs import JobSpec
from worker.model.request import TaskRequest


class Source(NamedTuple):
    """Where some work comes from."""

    file: str = ""
    """An input file. Empty for generated events, and for a job without input."""
    job: str = ""
    """Set where only the job itself knows what it does, as for a JDL job. Others may use the same file."""


Work = dict[Source, LumiRanges]
"""Some of a task's input: for each source, the lumis that are meant."""

GENERATED = Source()
"""The source of the events that a PrivateMC task generates."""
WHOLE: LumiRanges = {-1: [(0, 0)]}
"""Stands for all of a source whose lumis are not known. No run has this number."""
PLACEHOLDER: LumiRanges = {1: [(1, 1)]}
"""What the framework reports of NanoAOD tools name for every input."""


def total(parts: Iterable[Work]) -> Work:
    """Return all that is in any of the parts."""
    return {
        source: each[0] if len(each) == 1 else lumi_sets.union(each)
        for source, each in _by_source(parts).items()
    }


def without(work: Work, other: Work) -> Work:
    """Return the part of `work` that is not in `other`."""
    left = ((s, lumi_sets.difference(lumis, other[s]) if s in other else lumis) for s, lumis in work.items())
    return {source: lumis for source, lumis in left if lumis}


def common(work: Work, other: Work) -> Work:
    """Return what is in both. The time grows with the size of the first."""
    both = ((s, lumi_sets.intersection(lumis, other[s])) for s, lumis in work.items() if s in other)
    return {source: lumis for source, lumis in both if lumis}


def repeated(parts: Iterable[Work]) -> Work:
    """Return what is in more than one of the parts."""
    found = ((source, lumi_sets.overlap(each)) for source, each in _by_source(parts).items() if len(each) > 1)
    return {source: lumis for source, lumis in found if lumis}


def lumis_of(work: Work) -> LumiRanges:
    """Return the lumis of all sources together, as far as they are known."""
    return lumi_sets.union(lumis for lumis in work.values() if lumis != WHOLE)


def files_of(work: Work) -> list[str]:
    """Return the sorted names of the input files."""
    return sorted({source.file for source in work if source.file})


def _by_source(parts: Iterable[Work]) -> dict[Source, list[LumiRanges]]:
    gathered = defaultdict(list)
    for part in parts:
        for source, lumis in part.items():
            gathered[source].append(lumis)
    return gathered


class Input:
    """A task's input. It translates the files and lumi masks of jobs into Work, and back."""

    def __init__(self, request: TaskRequest, dataset: Dataset | None) -> None:
        self._request = request
        self.dataset = dataset or Dataset()
        self.files = {file.lfn: file for file in self.dataset.files}
        self._events_per_lumi = request.data.events_per_lumi or lumi_sets.EVENTS_PER_LUMI

    def selected(self, given: Sequence[Work]) -> Work:
        """Return all that the task is to do. `given` has the work of every job that was ever planned.

        With totalUnits, or jobs that are not cut by files and lumis, only the splitter knows what was chosen.
        """
        data, planned = self._request.data, total(given)
        if self._request.jobs or any(source.job for source in planned):
            return planned
        wanted = self.under(lumi_sets.Selection(data.lumi_mask, data.run_ranges))
        if data.total_units > 0 and planned:
            lacking = {file.lfn for file in self.dataset.files if file.sites == () and data.partial_dataset}
            wanted = {source: lumis for source, lumis in wanted.items() if source.file in lacking}
        return total([wanted, planned])

    def excluded(self) -> Work:
        """Return what the task would also select without Data.excludeFiles."""
        data = self._request.data
        return self._under(lumi_sets.Selection(data.lumi_mask, data.run_ranges), self.dataset.excluded)

    def under(self, selection: lumi_sets.Selection) -> Work:
        """Return the part of the dataset that a mask selects."""
        return self._under(selection, self.dataset.files)

    def _under(self, selection: lumi_sets.Selection, files: Iterable[DataFile]) -> Work:
        each = ((Source(file.lfn), self._selected_of(file, selection)) for file in files)
        return {source: lumis for source, lumis in each if lumis}

    def _selected_of(self, file: DataFile, selection: lumi_sets.Selection) -> LumiRanges:
        if file.lumis:
            return selection.of(file.lumis)
        by_files = self._request.data.splitting.lower() == "filebased"
        may_hold_data = (file.events or by_files) and not selection.restricts
        return WHOLE if may_hold_data or file.sites == () or not self.dataset.lumis_known else {}

    def given(self, spec: JobSpec) -> Work:
        """Return the work that a job is to do."""
        if spec.first_run is not None and spec.first_lumi is not None and spec.events:
            last = spec.first_lumi + (spec.events - 1) // self._events_per_lumi
            return {GENERATED: {spec.first_run: [(spec.first_lumi, last)]}}
        if spec.first_event is not None or not spec.files or not all(f in self.files for f in spec.files):
            return {Source(name, spec.rest_of or spec.id): WHOLE for name in spec.files or [""]}
        mask = lumi_sets.union([spec.lumis])
        each = ((Source(name), _given_of(self.files[name].lumis, mask)) for name in spec.files)
        return {source: lumis for source, lumis in each if lumis}

    def read(self, spec: JobSpec, report: JobReport, events: int | None) -> Work:
        """Return what an accepted attempt is credited with. A job that says nothing has read all it got."""
        given, listed = self.given(spec), {file.lfn: file for file in report.inputs}
        unread = set(report.skipped)
        is_trial = self._request.payload.one_event_mode
        if listed and not is_trial and listed.keys() <= {*spec.files}:
            unread |= {*spec.files} - listed.keys()
        opened = {source: lumis for source, lumis in given.items() if source.file not in unread}
        said = lumi_sets.union([report.lumis or {}])
        report_names_lumis = lumi_sets.intersection(lumis_of(given), said) if said else not events
        if report.lumis is None or is_trial or not report_names_lumis:
            return opened

        if not (said or spec.lumis or events is None):  # it has read nothing, and no mask explains that
            return {s: lumis for s, lumis in opened.items() if lumis == WHOLE and self._is_empty(s.file)}

        def is_whole(source: Source) -> bool:
            held = self.files[source.file].events if source.file in self.files else 0
            return source.file in listed and 0 < held <= listed[source.file].events

        each = (
            (source, lumis if lumis == WHOLE or is_whole(source) else lumi_sets.intersection(lumis, said))
            for source, lumis in opened.items()
        )
        return {source: lumis for source, lumis in each if lumis}

    def _is_empty(self, name: str) -> bool:
        return self.dataset.lumis_known and name in self.files and not self.files[name].events

    def read_unasked(self, spec: JobSpec, report: JobReport) -> Work:
        """Return the lumis of its files that a job names and was not given, as when it ignores its mask."""
        if not (spec.lumis and report.lumis) or report.lumis == PLACEHOLDER:
            return {}
        said, mask = lumi_sets.union([report.lumis]), lumi_sets.union([spec.lumis])
        beyond = lumi_sets.difference(said, mask)
        opened = [name for name in spec.files if name in self.files and name not in report.skipped]
        if not self.dataset.lumis_known:  # nobody knows which file has them
            return {Source(name): beyond for name in opened[:1] if beyond and beyond != said}
        each = ((Source(name), lumi_sets.intersection(beyond, self.files[name].lumis)) for name in opened)
        return {source: lumis for source, lumis in each if lumis}

    def events_in(self, spec: JobSpec, work: Work) -> int:
        """Return how many events this work has at least: those of its whole files, or all to generate."""
        if GENERATED in work:
            return (spec.events or 0) * (work == self.given(spec))
        files = ((self.files.get(source.file), lumis) for source, lumis in work.items() if not source.job)
        return sum(file.events for file, lumis in files if file and lumis == (file.lumis or WHOLE))

    def jobs_for(self, spec: JobSpec, work: Work) -> list[JobSpec]:
        """Return jobs like `spec`, and with its id, that together are given exactly this part of its work."""
        if work == self.given(spec):
            return [spec]
        if GENERATED in work:
            return list(self._generating(spec, work[GENERATED]))
        one = self._narrowed(spec, work)
        if self.given(one) == work:
            return [one]
        return [self._narrowed(spec, {source: lumis}) for source, lumis in work.items()]

    def _narrowed(self, spec: JobSpec, work: Work) -> JobSpec:
        names = {source.file for source in work}
        files = tuple(name for name in spec.files if name in names)
        if any(source.job for source in work):
            return replace(spec, files=files)
        known = [self.files[name] for name in files]
        parents = {parent for file in known for parent in file.parents}
        events = sum(
            file.events * lumi_sets.count(work[Source(file.lfn)]) // (lumi_sets.count(file.lumis) or 1)
            for file in known
        )
        is_all = not spec.lumis and all(work[Source(file.lfn)] in (file.lumis, WHOLE) for file in known)
        return replace(
            spec,
            files=files,
            parents=tuple(parent for parent in spec.parents if parent in parents),
            blocks=tuple(dict.fromkeys(file.block for file in known if file.block)),
            lumis={} if is_all else lumis_of(work) or spec.lumis,
            events=events or None,
        )

    def _generating(self, spec: JobSpec, lumis: LumiRanges) -> Iterator[JobSpec]:
        assert spec.first_run is not None and spec.first_lumi is not None and spec.events
        for first, last in lumis[spec.first_run]:
            before = (first - spec.first_lumi) * self._events_per_lumi
            events = min((last - first + 1) * self._events_per_lumi, spec.events - before)
            start = (spec.first_event or 1) + before
            yield replace(
                spec, events=events, first_lumi=first, first_event=start, last_event=start + events - 1
            )


def _given_of(held: LumiRanges, mask: LumiRanges) -> LumiRanges:
    if not held:
        return WHOLE
    if not mask:
        return held
    small, large = sorted((held, mask), key=lambda lumis: sum(map(len, lumis.values())))
    return lumi_sets.intersection(small, large)
