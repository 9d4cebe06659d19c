"""Runs an action, and lets the shapers set the resources of the jobs that it has planned."""

import dataclasses

import msgspec

from worker.contracts.actions import Action, Context, Done
from worker.contracts.hooks import naming_plugin
from worker.contracts.registry import SHAPERS
from worker.engine.admission import limited, memory_cap
from worker.errors import Fail, Refuse
from worker.model.base import replace
from worker.model.jobs import Resources
from worker.reading import convert


def run_action(action: Action, context: Context) -> Done:
    done = action.run(context)
    if not isinstance(done, Done):
        raise Fail(
            f"{type(action).__name__}.run must return Done, not {done!r}. Contact {context.settings.contact}."
        )
    if not done.new_round or not context.services.hooks(SHAPERS):
        return done
    round_, nodes = done.new_round
    if any(earlier.plan == round_.plan for earlier in context.record.rounds):
        return done  # these jobs ran before, and keep the resources that their rerun was given
    warnings = list(done.warnings)
    shaped = {asked: _shaped(context, asked, warnings) for asked in {node.asked for node in nodes.values()}}
    nodes = {job_id: replace(node, asked=shaped[node.asked]) for job_id, node in nodes.items()}
    return dataclasses.replace(done, new_round=(round_, nodes), warnings=warnings)


def _shaped(context: Context, asked: Resources, warnings: list[str]) -> Resources:
    limits = context.settings.limits
    for name, shaper in context.services.hooks(SHAPERS).items():
        with naming_plugin(name):
            wanted = shaper.resources(context.request, asked)
        if wanted is asked:
            continue
        try:
            wanted = convert(msgspec.to_builtins(wanted), Resources)
            cores = min(wanted.cores, limits.max_cores)
            # The jobs may keep the memory that they had, since the limit is higher after the first round.
            most_mb = max(memory_cap(cores, limits, resubmit=False), asked.memory_mb * (cores >= asked.cores))
            within = replace(
                wanted,
                cores=cores,
                memory_mb=min(wanted.memory_mb, most_mb),
                runtime_min=min(wanted.runtime_min, limits.max_runtime_min),
            )
            asked, _ = limited(within, limits, resubmit=True)
        except (Refuse, TypeError) as error:
            raise Fail(
                f"The plugin {name} gave the jobs resources that cannot be used: {error} "
                f"Contact {context.settings.contact}."
            ) from None
        if within != wanted:
            warnings.append(
                f"The plugin {name} asked for more than the limits allow, so jobs get the limits."
            )
    return asked
