"""DagmanCreator: writes the files of a round's DAG."""

import tempfile
from collections.abc import Iterator, Mapping
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from actions.chained import note_round_input
from actions.dag import names
from actions.dag.ads import block_file, block_numbers, failed_node_limit
from actions.dag.dag_job import dag_job
from actions.dag.files import SHARD, NodeVars, dag_file, schedd_scripts, wrapper_archive
from actions.dag.node_job import job_submit
from actions.dag.packs import pack_files, packs_of
from actions.dag.task_json import task_description
from worker import clock
from worker.api import DAG, JOBS, Action, Ad, Context, Done, Finding, Nodes, Plan, Refuse, dump, replace
from worker.condor.extra_jdl import ExtraJdl
from worker.condor.writer import describe, literal
from worker.contracts.registry import DELIVERIES
from worker.model.jobs import StoppedBy, job_order
from worker.model.record import RoundCopy
from worker.sites.profiles import Placement, place
from worker.store.bundle import ROUND, Member, fragment, pack
from worker.store.sandbox import check_sandbox, sandbox_of
from worker.store.task_jobs import jobs_of_round

LUMI_MASK = "lumi_mask.json"


class DagmanCreator(Action):
    offline = True
    needs = (JOBS,)
    makes = (DAG,)

    def run(self, context: Context) -> Done:
        number = context.round.number
        if context.round.bundle:
            return Done(f"The DAG of round {number} is already built.")
        if not context.services.offline:
            _check_own_sandbox(context)
            if context.request.data.input_task:
                note_round_input(context)
        plan, nodes = context.round_jobs()
        placement = place(context, plan, nodes)
        has_sandbox = sandbox_of(context.request, context.record) is not None
        mask_file = LUMI_MASK if context.request.data.lumi_mask else None
        description = context.artifacts.put(
            dag_job(context, nodes, placement.extra_jdl, mask_file, has_sandbox=has_sandbox).encode()
        )
        facts = {"layout": names.LAYOUT, "deliveries": _deliveries(context)}
        members = chain(
            _members(context, plan, nodes, placement, has_sandbox), _round_copy(context, nodes, facts)
        )
        programs = _programs(with_bytecode=context.settings.is_personal)
        bundle = context.artifacts.put(programs + pack(members))
        return Done(
            f"Built the DAG of round {number}, with {len(plan.jobs)} job(s).",
            warnings=placement.warnings,
            until_resubmit=True,
            change=lambda record: record.with_round(number, bundle=bundle, description=description, **facts),
        )

    def try_schedd(self, context: Context, ad: Ad) -> list[Finding]:
        """For `taskworker doctor`: try the DAG that `run` has built at a schedd, and run no job of it."""
        from actions.trial import try_schedd  # a worker has no use for it

        return try_schedd(context, ad)


def _check_own_sandbox(context: Context) -> None:
    """Check a sandbox that a client has uploaded, with the request or with a resubmission.

    So far it has been checked only against that client's limits, which may differ from the worker's.
    """
    earlier = [round_.sandbox for round_ in context.record.rounds[: context.round.number]]
    first = context.request.sandbox if context.request.remote_sandbox is None else None
    if (sandbox := context.round.sandbox if earlier else first) and sandbox not in earlier:
        with tempfile.NamedTemporaryFile(prefix="taskworker-") as copy:
            context.artifacts.get_file(sandbox, Path(copy.name))
            check_sandbox(Path(copy.name), context.settings.limits)


@cache
def _programs(*, with_bytecode: bool) -> bytes:
    """Return the packed scripts and wrapper. Cached, because they are the same in every bundle."""
    return fragment([*schedd_scripts(), (names.WRAPPER, wrapper_archive(with_bytecode=with_bytecode))])


def _deliveries(context: Context) -> tuple[str, ...]:
    hooks = sorted(context.services.hooks(DELIVERIES).items(), key=lambda hook: hook[1].order)
    return tuple(name for name, delivery in hooks if delivery.applies(context.request))


def _round_copy(context: Context, nodes: Nodes, facts: Mapping[str, Any]) -> Iterator[Member]:
    """Yield the copy of the round that a restored Redis is repaired from.

    This is a generator so that it reads the record last: making the other members can add to the record.
    """
    record = context.task.record
    round_ = replace(record.rounds[context.round.number], **facts)
    if round_.part:  # with the jobs that were killed while it waited
        nodes = context.task.nodes([round_.number])[round_.number]
    yield (
        ROUND,
        dump(
            RoundCopy(
                round=round_,
                nodes=nodes,
                artifacts=record.artifacts,
                groups=record.groups,
                excused=record.excused,
                parts=tuple(other for other in record.rounds if other.part),
            )
        ),
    )


def _members(
    context: Context, plan: Plan, nodes: Nodes, placement: Placement, has_sandbox: bool
) -> Iterator[Member]:
    settings, profiles = context.settings.jobs, placement.profiles
    task, blocks = task_description(context), block_numbers(plan.jobs)
    packs = packs_of(plan.jobs, profiles)
    earlier, retried = _earlier_attempts(context)
    node_vars = NodeVars(
        profile={job_id: number for number, profile in enumerate(profiles) for job_id in profile.job_ids},
        earlier_attempts=earlier,
        delay_s=_release_delays(context, plan, placement.extra_jdl),
        block_numbers=blocks,
        packs=packs,
        retried=retried,
        is_chained=bool(context.request.data.input_task),
    )
    yield names.DAG, dag_file(plan.jobs, node_vars, settings).encode()
    shared = profiles[0].commands if len(profiles) == 1 else None
    described = partial(job_submit, context, task, shared, has_sandbox=has_sandbox, has_blocks=bool(blocks))
    yield "Job.submit", described().encode()
    if packs:
        yield "Pack.submit", described(pack_size=max(map(len, packs.values()))).encode()
        yield from pack_files(packs, nodes, earlier, context.settings)
    if shared is None:
        for number, profile in enumerate(profiles):
            yield f"profile.{number}.submit", describe(profile.commands).encode()
    policy = {
        "retry_exit_codes": settings.retry_exit_codes,
        "failed_node_limit": failed_node_limit(context),
        "retry_delay_s": settings.retry_delay_s,
    }
    yield "policy.json", dump(policy)
    yield names.TASK, dump(task)
    for start in range(0, len(plan.jobs), SHARD):
        shard = plan.jobs[start : start + SHARD]
        yield f"jobs.{start // SHARD}.json", dump(shard)
        if blocks:
            yield f"blocks.{start // SHARD}.submit", block_file(shard, blocks).encode()
    if context.request.data.lumi_mask:
        yield LUMI_MASK, msgspec.json.encode(context.request.data.lumi_mask)


def _earlier_attempts(context: Context) -> tuple[dict[str, int], set[str]]:
    """Also return the jobs for which this round goes on with the retries that a pack has left to it."""
    if context.round.number == 0:
        return {}, set()
    jobs = jobs_of_round(context)
    retried = {job.id for job in jobs for _, node in job.parts[-2:-1] if node.stopped_by is StoppedBy.RETRY}
    return {job.id: len(job.attempts) for job in jobs}, set() if context.round.resubmitted else retried


def _release_delays(context: Context, plan: Plan, extra: ExtraJdl) -> dict[str, int]:
    """Return the seconds that each job waits before DAGMan submits it.

    Job n may start n times CRAB_JobReleaseTimeout after the task began. A later round waits only for what is
    left of that time.
    """
    interval_s = _release_interval(extra)
    if not interval_s:
        return {}
    passed_s = int(clock.now() - context.record.created) if context.round.number else 0
    return {job.id: max(job_order(job.id)[1] * interval_s - passed_s, 0) for job in plan.jobs}


def _release_interval(extra: ExtraJdl) -> int:
    value = extra.value("CRAB_JobReleaseTimeout")
    text = "0" if value is None else literal(value)
    if not text.isdecimal():
        raise Refuse(f"CRAB_JobReleaseTimeout must be a whole number of seconds, not {text}.")
    return int(text)
