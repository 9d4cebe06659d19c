"""The schedd pickers, and which schedds they are offered."""

import random
from collections import Counter

import pytest

from plugins.pickers import CapacityPicker, MemoryPicker
from worker.contracts.condor import Offer
from worker.schedds.availability import Availability, _states
from worker.services import Services
from worker.settings import Settings
from worker.store.schedds import Stats

FREE = {
    **{"DetectedMemory": 1000, "TotalFreeMemoryMB": 1000, "MaxJobsRunning": 100, "TotalRunningJobs": 0},
    **{"TransferQueueMaxUploading": 10, "TransferQueueNumUploading": 0},
}


def offer(name="s", weight=1, dags=0, **ad):
    return Offer(name, FREE | ad, weight, dags, 10)


def share_of_first(picker, *offers):
    random.seed(1)
    pick = picker(Services(Settings(), offline=True)).pick
    return Counter(pick(offers, "u").name for _ in range(2000))[offers[0].name] / 2000


@pytest.mark.parametrize(
    "scarce", [{"TotalFreeMemoryMB": 100}, {"TotalRunningJobs": 90}, {"TransferQueueNumUploading": 9}]
)
def test_the_scarcest_resource_decides(scarce):
    assert share_of_first(CapacityPicker, offer("busy", **scarce), offer()) == pytest.approx(1 / 11, abs=0.02)
    assert share_of_first(CapacityPicker, offer("busy", 10, **scarce), offer()) == pytest.approx(
        1 / 2, abs=0.04
    )


def test_memory_weights_and_sparse_ads():
    assert share_of_first(MemoryPicker, offer("big", DetectedMemory=3000), offer()) == pytest.approx(
        3 / 4, abs=0.04
    )
    bare = [Offer(name, {}, 1, 0, 10) for name in "ab"]
    assert share_of_first(CapacityPicker, *bare) == pytest.approx(1 / 2, abs=0.04)


@pytest.mark.parametrize(
    ("schedd", "stats", "why"),
    [
        (offer(IsOK=False), Stats(), "unhealthy"),
        (offer(dags=10), Stats(), "full"),
        (offer(StartSchedulerUniverse=False), Stats(), "full"),
        (offer(), Stats(drained=True), "drained"),
        (offer(), Stats(unreachable="refused"), "unreachable"),
        (offer(), Stats(rest_until=1e12), "resting"),
    ],
)
def test_unfit_schedds_are_not_on_offer(schedd, stats, why):
    [(availability, reason)] = _states(schedd, stats, is_listed=True)
    assert availability is not Availability.READY and reason.startswith(why)
