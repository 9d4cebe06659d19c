"""DagmanCreator: writes the files of a round's DAG."""

from collections.abc import Iterator

import msgspec

from actions.dag import names
from actions.dag.bundle import SHARD, dag_file, pack, runtime_file
from actions.dag.dag_job import dag_job
from actions.dag.node_job import job_submit
from actions.dag.task_ads import failed_node_limit
from actions.payload import task_file, wrapper_archive
from worker.condor.extra_jdl import user_commands
from worker.condor.writer import describe, literal
from worker.contracts.actions import Action, Context, Done
from worker.errors import Refuse
from worker.model.base import dump
from worker.model.jobs import Plan
from worker.placement import Placement, place
from worker.sandbox import sandbox_of

LUMI_MASK = "lumi_mask.json"


class DagmanCreator(Action):
    offline = True

    def run(self, context: Context) -> Done:
        number = context.round.number
        if context.round.bundle:
            return Done(f"The DAG of round {number} is already built.")
        plan, nodes = context.round_jobs()
        placement = place(context, plan, nodes)
        has_sandbox = sandbox_of(context.request, context.record) is not None
        mask_file = LUMI_MASK if context.request.data.lumi_mask else None
        description = context.artifacts.put(
            dag_job(context, nodes, mask_file, has_sandbox=has_sandbox).encode()
        )
        bundle = context.artifacts.put(pack(_members(context, plan, placement, has_sandbox)))
        return Done(
            f"Built the DAG of round {number}, with {len(plan.jobs)} job(s).",
            warnings=placement.warnings,
            change=lambda record: record.with_round(number, bundle=bundle, description=description),
        )


def _members(
    context: Context, plan: Plan, placement: Placement, has_sandbox: bool
) -> Iterator[tuple[str, bytes]]:
    settings, profiles = context.settings.jobs, placement.profiles
    profile_of = {job_id: number for number, profile in enumerate(profiles) for job_id in profile.job_ids}
    release_interval_s = _release_interval(context)
    yield (
        names.DAG,
        dag_file(plan.jobs, profile_of, settings.retries, staggered=bool(release_interval_s)).encode(),
    )
    shared = profiles[0].commands if len(profiles) == 1 else None
    yield "Job.submit", job_submit(context, shared, has_sandbox=has_sandbox).encode()
    if shared is None:
        for number, profile in enumerate(profiles):
            yield f"profile.{number}.submit", describe(profile.commands).encode()
    yield names.BOOTSTRAP, runtime_file(names.BOOTSTRAP)
    yield "postjob.py", runtime_file("postjob.py")
    policy = {
        "retry_exit_codes": settings.retry_exit_codes,
        "failed_node_limit": failed_node_limit(context),
        "release_interval_s": release_interval_s,
    }
    yield "policy.json", dump(policy)
    yield "wrapper.pyz", wrapper_archive()
    yield "task.json", task_file(context)
    for start in range(0, len(plan.jobs), SHARD):
        yield f"jobs.{start // SHARD}.json", dump(plan.jobs[start : start + SHARD])
    if context.request.data.lumi_mask:
        yield LUMI_MASK, msgspec.json.encode(context.request.data.lumi_mask)


def _release_interval(context: Context) -> int:
    for name, value in user_commands(context.request, context.settings).items():
        if name.lower() == "my.crab_jobreleasetimeout":
            if not literal(value).isdecimal():
                raise Refuse(
                    f"CRAB_JobReleaseTimeout must be a whole number of seconds, not {literal(value)}."
                )
            return int(literal(value))
    return 0
