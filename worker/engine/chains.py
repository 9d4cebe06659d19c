"""Checks that the actions of each chain are in a possible order, by what each needs and makes."""

from collections.abc import Callable, Iterator

from worker.contracts.actions import JOBS, Action
from worker.model.states import Command
from worker.settings.core import ChainSettings


def faults_of(chains: ChainSettings, action_named: Callable[[str], Action]) -> Iterator[str]:
    listed = {*chains.submit, *chains.resubmit, *chains.kill}
    for side, placed in (("before", chains.before), ("after", chains.after)):
        for anchor in sorted(placed.keys() - listed):
            yield f"chains.{side} names {anchor}, which is none of {', '.join(sorted(listed))}."
    for command in Command:
        actions = [(name, action_named(name)) for name in chains.of(command)]
        yield from _faults(f"the {command.lower()} chain", actions, has_jobs=command is Command.RESUBMIT)
    if chains.of(Command.SUBMIT)[-1] != chains.of(Command.RESUBMIT)[-1]:
        yield "chains.submit and chains.resubmit must end in the same action, which follows the jobs."


def _faults(chain: str, actions: list[tuple[str, Action]], *, has_jobs: bool) -> Iterator[str]:
    """An action that does not declare `makes` is assumed to make whatever later actions need."""
    made = {JOBS} if has_jobs else set()
    for index, (name, action) in enumerate(actions):
        later = actions[index + 1 :]
        if action.last and later:
            yield f"In {chain}, {later[0][0]} would never run: {name} must be the last action."
        for need in sorted({*action.needs, *action.uses} - made):
            if maker := next((other for other, each in later if need in (each.makes or ())), None):
                yield f"In {chain}, {name} needs {need}, and so must come after {maker}."
            elif need in action.needs and all(each.makes is not None for _, each in actions[:index]):
                yield f"In {chain}, {name} needs {need}, which no action before it makes."
        made.update(action.makes or ())
    name, action = actions[-1]
    if action.makes is not None and not any(each.last for _, each in actions):
        yield f"{chain.capitalize()} ends in {name}, which cannot end a task."
