"""The local pool's sites. They come through an entry point, so other services never load that pool's code."""

from functools import cache
from importlib.metadata import distribution

from worker.settings import Settings
from worker.settings.sites import ComputingElement


def local_elements(settings: Settings) -> dict[str, ComputingElement]:
    """Return the local pool's computing elements, in the form of `sites.elements`; none for another pool."""
    return _described() if settings.uses_local_pool else {}


@cache
def _described() -> dict[str, ComputingElement]:
    [point] = distribution("crab-taskworker").entry_points.select(group="taskworker.local_sites")
    described: dict[str, ComputingElement] = point.load()()
    return described
