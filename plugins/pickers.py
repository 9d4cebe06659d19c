"""Schedd pickers.

Both draw at random. The collector's figures lag, so always taking the best schedd would send a whole burst of
tasks to the same one.
"""

import random
from collections.abc import Sequence

from worker.api import Choice, Offer, ScheddPicker


class CapacityPicker(ScheddPicker):
    """Weighs a schedd by the scarcest of its free memory, job slots and upload slots, as CRAB does."""

    def pick(self, offers: Sequence[Offer], user: str) -> Choice:
        shares = {
            "memory": _shares(offers, "DetectedMemory", free="TotalFreeMemoryMB"),
            "job slots": _shares(offers, "MaxJobsRunning", used="TotalRunningJobs"),
            "upload slots": _shares(offers, "TransferQueueMaxUploading", used="TransferQueueNumUploading"),
        }
        scarcest = [min((share[n], what) for what, share in shares.items()) for n in range(len(offers))]
        return _draw(offers, [(share, f"scarcest: {what}") for share, what in scarcest])


class MemoryPicker(ScheddPicker):
    """Weighs a schedd by its installed memory."""

    def pick(self, offers: Sequence[Offer], user: str) -> Choice:
        sizes = [_number(offer, "DetectedMemory", 24 * 1024) for offer in offers]
        return _draw(offers, [(size, f"{size:.0f} MB") for size in sizes])


def _number(offer: Offer, attribute: str, otherwise: float) -> float:
    value = offer.ad.get(attribute)
    return value if isinstance(value, int | float) else otherwise


def _shares(offers: Sequence[Offer], capacity: str, *, free: str = "", used: str = "") -> list[float]:
    """Return what each schedd has free, as a share of what all have in total."""
    total = sum(_number(offer, capacity, 0) for offer in offers)
    shares = []
    for offer in offers:
        size = _number(offer, capacity, 0)
        left = _number(offer, free, size - _number(offer, used, 0))
        # A limit of 0 means that there is none.
        shares.append(max(0, left) / total if size > 0 else 1.0)
    return shares


def _draw(offers: Sequence[Offer], merits: Sequence[tuple[float, str]]) -> Choice:
    weights = [merit * offer.weight for offer, (merit, _) in zip(offers, merits, strict=True)]
    if not any(weights):
        weights = [1.0] * len(offers)
    odds = ", ".join(
        f"{offer.name} {weight / sum(weights):.0%} ({why})"
        for offer, weight, (_, why) in zip(offers, weights, merits, strict=True)
    )
    return Choice(random.choices(offers, weights)[0].name, f"drawn from {odds}")
