"""Splitter: cuts a task into the jobs of its first round."""

from worker.api import (
    DATASET,
    INPUT,
    JOBS,
    SPLITTERS,
    Action,
    Context,
    Dataset,
    Done,
    Fail,
    Plan,
    Refuse,
    Split,
    check_job_count,
    in_bulk,
    round_for,
)
from worker.engine.admission import chosen_splitter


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
    algorithm = context.services.plugin(SPLITTERS, chosen_splitter(context.request))
    return algorithm.split(context.request, _input(context))


def _input(context: Context) -> Dataset:
    if context.request.payload.job_type == "PrivateMC":
        return Dataset()
    if DATASET not in context.record.artifacts:
        raise Fail("No input has been looked up: the chain needs DataDiscovery before Splitter.")
    return context.artifacts.load(context.record.artifacts[DATASET], Dataset)
