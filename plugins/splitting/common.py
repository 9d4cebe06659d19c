"""What the splitting algorithms share."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from worker.api import DataFile, DataRequest, Dataset, JobSpec, LumiRanges, Plan, Refuse
from worker.api import lumis as lumi_sets

Sites = tuple[str, ...] | None


def units_per_job(data: DataRequest, unit: str) -> int:
    if data.units_per_job is None:
        raise Refuse(f"{data.splitting} splitting needs Data.unitsPerJob: the {unit} per job.")
    return data.units_per_job


def unit_limit(total_units: float, available: Callable[[], int], unit: str) -> int | None:
    """Return totalUnits as a count; None for everything."""
    if total_units <= 0:
        return None
    if total_units >= 1:
        return int(total_units)
    whole = available()
    if limit := int(total_units * whole + 0.5):
        return limit
    raise Refuse(f"Data.totalUnits {total_units:g} of the input's {whole} {unit} rounds to none.", "no_jobs")


def reachable(dataset: Dataset) -> list[DataFile]:
    return [file for file in dataset.files if file.sites != ()]


def site_groups(files: Iterable[DataFile]) -> list[list[DataFile]]:
    """Gather the files that are at the same sites, in CRAB's order of groups."""
    groups: dict[Sites, list[DataFile]] = {}
    for file in files:
        groups.setdefault(file.sites, []).append(file)
    return [groups[sites] for sites in sorted(groups, key=lambda sites: sites or (), reverse=True)]


def inputs_of(files: Sequence[DataFile]) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """Return a job's files, parents and blocks, each once."""
    if len(files) == 1:
        file = files[0]
        return (file.lfn,), file.parents, (file.block,) if file.block else ()
    if len(files) == 2:
        # A fast path: jobs of two files are as common as jobs of one, and need no dictionaries.
        one, other = files
        if one.block == other.block and one is not other and not (one.parents or other.parents):
            return (one.lfn, other.lfn), (), (one.block,) if one.block else ()
    return (
        tuple({file.lfn: None for file in files}),
        tuple({parent: None for file in files for parent in file.parents}),
        tuple({file.block: None for file in files if file.block}),
    )


def plan_of(algorithm: str, jobs: list[JobSpec], lumis_per_job: Sequence[int], stage: str = "jobs") -> Plan:
    summary: dict[str, int | float | str] = {"algo": algorithm, "total_jobs": len(jobs)}
    sizes = {"lumis": lumis_per_job, "events": [job.events or 0 for job in jobs]}
    if jobs[0].first_event is None:
        sizes["files"] = [len(job.files) for job in jobs]
    for unit, values in sizes.items():
        summary[f"total_{unit}"] = total = sum(values)
        summary[f"min_{unit}"] = min(values)
        summary[f"avg_{unit}"] = round(total / len(values), 2)
        summary[f"max_{unit}"] = max(values)
    return Plan(jobs=jobs, stage=stage, summary=summary)


def selected_lumis(files: Sequence[DataFile], selection: lumi_sets.Selection) -> dict[str, LumiRanges]:
    """Return the selected lumis of each file that has any. Refuses if none has."""
    selected = {file.lfn: lumis for file in files if (lumis := selection.of(file.lumis))}
    if not selected:
        raise _nothing_selected(files, selection)
    return selected


def _nothing_selected(files: Sequence[DataFile], selection: lumi_sets.Selection) -> Refuse:
    """Say why no lumi of `files` is selected."""
    spell, ranges_of = lumi_sets.spell, lumi_sets.ranges_of
    runs = set(chain.from_iterable(file.lumis for file in files))
    if not runs:
        why = "none of the input files has lumis. Use FileBased splitting, without lumiMask and runRange"
    elif selection.mask == {}:
        why = "Data.runRange has none of the runs of Data.lumiMask"
    elif selection.mask and (shared := runs & selection.mask.keys()):
        run = min(shared)
        held = lumi_sets.union({run: file.lumis.get(run, [])} for file in files)[run]
        why = (
            f"the lumi mask and the input share run(s) {spell(ranges_of(shared))}, but no lumi. In run {run} "
            f"the mask has lumis {spell(selection.mask[run])} and the input has {spell(held)}"
        )
    else:
        why = (
            f"Data.lumiMask and runRange select run(s) {spell(selection.runs())}, "
            f"but the input has run(s) {spell(ranges_of(runs))}"
        )
    return Refuse(f"The task has no jobs: {why}.", "no_jobs")
