"""Splitter: cuts a task into the jobs of its first round."""

from worker.bulk import in_bulk
from worker.contracts.actions import Action, Context, Done, round_for
from worker.contracts.data import catalog_name
from worker.contracts.registry import SPLITTERS
from worker.contracts.splitting import Split, check_job_count
from worker.errors import Fail, Refuse
from worker.model.dataset import DATASET, Dataset
from worker.model.jobs import Plan
from worker.model.request import DataRequest


class Splitter(Action):
    offline = True

    @in_bulk()
    def run(self, context: Context) -> Done:
        if context.record.unsent_round:
            return Done("The jobs are already planned.")
        split = _given_jobs(context) if context.request.jobs else _split(context)
        jobs = len(split.plan.jobs)
        if not jobs:
            raise Refuse(f"{context.request.data.splitting} splitting gives no jobs.", "no_jobs")
        check_job_count(jobs, context.settings.limits.max_jobs, "Divide it into several tasks.")
        return Done(
            f"Planned {jobs} job(s).",
            warnings=split.warnings,
            new_round=round_for(context, split.plan, "the task's first jobs"),
        )


def _given_jobs(context: Context) -> Split:
    jobs = list(context.request.jobs)
    return Split(Plan(jobs=jobs, summary={"algo": "Given", "total_jobs": len(jobs)}))


def _split(context: Context) -> Split:
    request = context.request
    _check_units(request.data)
    known = {name.lower(): name for name in SPLITTERS.entries()}
    name = known.get(request.data.splitting.lower())
    if name is None:
        choices = ", ".join(sorted(known.values()))
        raise Refuse(f"Data.splitting {request.data.splitting[:40]!r} is not one of {choices}.")
    algorithm = context.services.plugin(SPLITTERS, name)
    job_type = request.payload.job_type
    if algorithm.job_type != job_type:
        fitting = [other for other in sorted(known.values()) if SPLITTERS.load(other).job_type == job_type]
        raise Refuse(
            f"Data.splitting {name} is for {algorithm.job_type} tasks; "
            f"with JobType.pluginName {job_type}, use {' or '.join(fitting)}."
        )
    return algorithm.split(request, _input(context))


def _check_units(data: DataRequest) -> None:
    for name, value in (("unitsPerJob", data.units_per_job), ("eventsPerLumi", data.events_per_lumi)):
        if value is not None and value < 1:
            raise Refuse(f"{name} must be at least 1, not {value}.")
    if not abs(data.total_units) < 2**63:
        raise Refuse(f"Data.totalUnits must be a count, or a fraction below 1, not {data.total_units:g}.")


def _input(context: Context) -> Dataset:
    named = catalog_name(context.request) is not None
    if context.request.payload.job_type == "PrivateMC":
        if named:
            raise Refuse("A PrivateMC task has no input: remove inputDataset, userInputFiles and catalog.")
        return Dataset()
    if not named:
        raise Refuse("An Analysis task needs input: set Data.inputDataset, userInputFiles or catalog.")
    if DATASET not in context.record.artifacts:
        raise Fail("No input has been looked up: the chain needs DataDiscovery before Splitter.")
    return context.artifacts.load(context.record.artifacts[DATASET], Dataset)
