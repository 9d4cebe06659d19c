"""Decides what becomes of selected input that no job can read."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from worker.contracts.actions import Context
from worker.contracts.plugins import Found
from worker.errors import Refuse
from worker.model.base import replace
from worker.model.dataset import DataFile, some_of
from worker.model.exclusion import files_fitting
from worker.model.lumis import Selection, count, intersection, union
from worker.model.request import DataRequest, TaskRequest
from worker.sites.site_lists import SiteRules

_REASONS_SHOWN = 5
_NOWHERE = "that can run nowhere"


def usable_input(context: Context, found: Found) -> Found:
    """Refuse a task that selects input which no job can read, unless it has Data.partialDataset.

    In the result, every unreadable file has no sites. `unusable` lists those of them that the task selects.
    """
    if not found.dataset.files:
        raise Refuse("The task has no jobs: its input has no files.", "no_jobs")
    found = _without_excluded(context.request, found)
    data, files = context.request.data, found.dataset.files
    if repeated := [name for name, times in Counter(file.lfn for file in files).items() if times > 1]:
        raise Refuse(f"The catalogue lists files more than once: {some_of(repeated, 3)}.")
    closed = _unusable_site_lists(SiteRules(context.services, context.request), files)
    why = {file.lfn: _NOWHERE for file in files if file.sites in closed} | dict(found.unusable)
    if not why:
        return found
    selection = Selection(data.lumi_mask, data.run_ranges)
    selected = [file for file in files if not file.lumis or selection.of(file.lumis)]
    lacking = [file for file in selected if file.lfn in why]
    rest = [file for file in selected if file.lfn not in why]
    if len(why) == len(files) and not lacking:
        lacking = files
    if _count_is_filled(data, selection, rest, lacking):
        lacking = []
    gaps = list(_described(lacking, why, closed))
    what = [f"It has {gap}" for gap in gaps] + list(found.warnings)
    if lacking and not rest:
        raise Refuse(" ".join(["The task has no jobs: none of its input can be read.", *what]), "no_jobs")
    if lacking and not data.partial_dataset:
        remedy = "To run on the rest, and have these listed as missing, set Data.partialDataset = true."
        raise Refuse(" ".join(["Part of the input cannot be read.", *what, remedy]), "partial_input")
    return Found(
        replace(found.dataset, files=[replace(f, sites=()) if f.lfn in why else f for f in files]),
        [*found.warnings, *(f"Skipped {gap}" for gap in gaps)],
        {file.lfn: why[file.lfn] for file in lacking},
    )


def _without_excluded(request: TaskRequest, found: Found) -> Found:
    """A name that fits no file is no mistake, since one list of bad files may serve many datasets."""
    if not (request.data.exclude_files or request.excluded):
        return found
    listed = found.dataset.files
    fitting = files_fitting(request.data.exclude_files, (file.lfn for file in listed), "Data.excludeFiles")
    bad = {name for names in fitting.values() for name in names}
    gone = bad.union(request.excluded)
    if not (files := [file for file in listed if file.lfn not in gone]):
        raise Refuse("The task has no jobs: Data.excludeFiles leaves out all of its input.", "no_jobs")
    warnings = list(found.warnings)
    if bad:
        warnings.append(f"Data.excludeFiles leaves out {len(bad):,} file(s): {some_of(bad, 3)}.")
    if unused := [entry for entry, names in fitting.items() if not names]:
        warnings.append(f"In Data.excludeFiles, no file of the input fits {some_of(unused, 3)}.")
    dataset = replace(found.dataset, files=files, excluded=[file for file in listed if file.lfn in bad])
    return Found(dataset, warnings, {name: why for name, why in found.unusable.items() if name not in gone})


def _unusable_site_lists(rules: SiteRules, files: list[DataFile]) -> dict[tuple[str, ...] | None, set[str]]:
    """Return the files' site lists in which no site can run the jobs, each with the reasons."""
    closed: dict[tuple[str, ...] | None, set[str]] = {}
    for sites in {file.sites for file in files if file.sites is not None}:
        if not sites:
            closed[sites] = {"no site has a complete copy"}
        elif (choice := rules.choose(sites)).sites == () and choice.data is not None:
            closed[sites] = {f"{site}: {choice.objections(site)[0].text}" for site in sites}
    return closed


def _count_is_filled(
    data: DataRequest, selection: Selection, rest: list[DataFile], lacking: list[DataFile]
) -> bool:
    """Whether the readable files, `rest`, have enough whole lumis to fill a totalUnits that is a count."""
    if data.total_units < 1:
        return False
    lumis = union(selection.of(file.lumis) for file in rest)
    if intersection(union(file.lumis for file in lacking), lumis):
        return False
    events = sum(f.events * count(selection.of(f.lumis)) // count(f.lumis) for f in rest if f.lumis)
    units = {
        "filebased": len(rest),
        "lumibased": count(lumis),
        "eventawarelumibased": events,
        "automatic": events if any(file.events for file in rest) else count(lumis),
    }
    return units.get(data.splitting.lower(), 0) >= data.total_units


def _described(
    files: list[DataFile], why: dict[str, str], closed: dict[tuple[str, ...] | None, set[str]]
) -> Iterator[str]:
    by_reason = defaultdict(list)
    for file in files:
        by_reason[why[file.lfn]].append(file)
    if stranded := by_reason.pop(_NOWHERE, None):
        blocks = {file.block or file.lfn for file in stranded}
        reasons = sorted(set().union(*(closed[sites] for sites in {file.sites for file in stranded})))
        shown = "; ".join(reasons[:_REASONS_SHOWN] + ["..."] * (len(reasons) > _REASONS_SHOWN))
        yield f"{len(blocks)} block(s) {_NOWHERE} ({shown}): {some_of(blocks)}."
    for reason, group in by_reason.items():
        yield f"{len(group)} file(s) {reason}: {some_of([file.lfn for file in group], 3)}."
