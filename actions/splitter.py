"""Splitter: cuts a task into the jobs of its first round."""

from worker.api import (
    DATASET,
    DAY,
    INPUT,
    JOBS,
    SPLITTERS,
    Action,
    Context,
    Dataset,
    Done,
    Fail,
    Plan,
    Record,
    Refuse,
    Settings,
    Split,
    check_job_count,
    clock,
    in_bulk,
    replace,
    round_for,
)
from worker.engine.admission import chosen_splitter

NEEDS_THE_WORKER = (
    "The task runs in several rounds, which begin only while your worker runs. If this machine ends your "
    "processes when you log out, the next `taskworker status` lets it go on."
)


class Splitter(Action):
    offline = True
    uses = (INPUT,)
    makes = (JOBS,)

    @in_bulk()
    def run(self, context: Context) -> Done:
        if context.record.unsent_round:
            return Done("The jobs are already planned.")
        split = _given_jobs(context) if context.request.jobs else _split(context)
        jobs = len(split.plan.jobs)
        if not jobs:
            raise Refuse(f"{context.request.data.splitting} splitting gives no jobs.", "no_jobs")
        settings = context.settings
        check_job_count(
            jobs, settings.limits.max_jobs_from(context.request.origin), "Divide it into several tasks."
        )
        is_large = jobs > settings.limits.max_round_jobs
        return Done(
            f"Planned {jobs} job(s).",
            warnings=[*split.warnings, *[NEEDS_THE_WORKER] * (is_large and settings.uses_existing_pool)],
            new_round=round_for(context, split.plan, "the task's first jobs"),
            change=lambda record: _with_whole_life(record, context.settings),
        )


def _with_whole_life(record: Record, settings: Settings) -> Record:
    """The days that a task has waited for its input, as for a recall from tape, are added to its life."""
    days = int((clock.now() - record.created) / DAY)
    if not days or clock.now() >= record.expires:
        return record
    return replace(record, expires=record.created + (days + settings.limits.lifetime_days) * DAY)


def _given_jobs(context: Context) -> Split:
    jobs = list(context.request.jobs)
    return Split(Plan(jobs=jobs, summary={"algo": "Given", "total_jobs": len(jobs)}))


def _split(context: Context) -> Split:
    algorithm = context.services.plugin(SPLITTERS, chosen_splitter(context.request))
    return algorithm.split(context.request, _input(context))


def _input(context: Context) -> Dataset:
    if context.request.payload.job_type == "PrivateMC":
        return Dataset()
    if DATASET not in context.record.artifacts:
        raise Fail("No input has been looked up: the chain needs DataDiscovery before Splitter.")
    return context.artifacts.load(context.record.artifacts[DATASET], Dataset)
