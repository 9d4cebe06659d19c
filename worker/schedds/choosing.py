"""Picks one of the schedds that are ready."""

from collections.abc import Sequence

from worker.contracts.registry import PICKERS
from worker.contracts.services import Services
from worker.errors import Fail
from worker.schedds.standing import Standing


def choose(services: Services, ready: Sequence[Standing], user: str) -> tuple[Standing, str] | None:
    """Return a schedd and why it was chosen.

    Return None if every candidate has just rested, and another task is already probing it.
    """
    picker = services.plugin(PICKERS, services.settings.schedds.picker)
    left = {candidate.offer.name: candidate for candidate in ready}
    while left:
        choice = picker.pick([candidate.offer for candidate in left.values()], user)
        if choice.name not in left:
            raise Fail(f"The schedd picker chose {choice.name!r}, which was not on offer.")
        chosen = left.pop(choice.name)
        if chosen.stats.rest_until is None:
            return chosen, choice.reason
        if services.stats.claim_probe(choice.name):
            return chosen, f"{choice.reason}; this task probes it after its rest"
    return None
