"""Matches a job with queue descriptions, by DIRAC's rules.

The descriptions are in the settings. Those of the local pool come through an entry point, so that a service
with another pool never loads the local pool's code.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution

from worker.model.jobs import QueueNeeds
from worker.settings import Settings
from worker.settings.sites import ComputingElement, Limits, SiteSettings
from worker.sites.reasons import Reason, shortfall, some_of

DEFAULT_MAX_RAM = 2048
SI00_PER_HEPSPEC = 250
_SIZE_TAG = re.compile(r"([1-9][0-9]{0,8})(Processors|GB)")


@dataclass(frozen=True)
class Demand:
    """A job, as far as a queue description can judge it."""

    needs: QueueNeeds
    cores: int
    memory_mb: int
    groups: frozenset[str]
    minutes: int | None = None
    """Wall time. If it is given, `needs.cpu_time` is not used."""
    architectures: tuple[str, ...] = ()

    @property
    def tags(self) -> set[str]:
        tags = set(self.needs.tags)
        if self.needs.whole_node:
            tags.add("WholeNode")
        if self.needs.whole_node or self.cores > 1:
            tags.add("MultiProcessor")
        return tags


@dataclass(frozen=True)
class DescribedQueue:
    """A queue with its computing element's defaults filled in."""

    name: str
    site: str
    element: str
    cpu_time: float
    minutes: float
    platforms: tuple[str, ...]
    architectures: tuple[str, ...]
    job_types: tuple[str, ...]
    tags: frozenset[str]
    required_tags: frozenset[str]
    processors: int
    max_ram: int | None
    owner_group: str | None
    limits: Mapping[str, Limits]
    """By the name of the site or element that sets them."""

    def offers(self, tag: str) -> bool:
        cores, memory_mb = size_of_tag(tag) or (None, None)
        if cores is None or memory_mb is None or tag in self.tags:
            return tag in self.tags
        return cores <= self.processors and memory_mb <= (self.max_ram or 0)


def size_of_tag(tag: str) -> tuple[int, int] | None:
    """Return the cores and MB that a tag such as 4Processors or 8GB stands for."""
    if tag == "MultiProcessor":
        return 2, 0
    if match := _SIZE_TAG.fullmatch(tag):
        return (0, int(match[1]) * 1000) if match[2] == "GB" else (int(match[1]), 0)
    return None


def queues_by_site(
    elements: Mapping[str, ComputingElement], settings: SiteSettings
) -> dict[str, list[DescribedQueue]]:
    queues: dict[str, list[DescribedQueue]] = {}
    for element_name, element in elements.items():
        for name, queue in element.queues.items():
            power = queue.si00 / SI00_PER_HEPSPEC if queue.si00 else settings.hepspec_per_core
            cpu_time = queue.cpu_time or 0
            whole_node = element.whole_node if queue.whole_node is None else queue.whole_node
            queues.setdefault(element.site, []).append(
                DescribedQueue(
                    name=f"{element_name}/{name}",
                    site=element.site,
                    element=element_name,
                    # Rounded, or a job that asks for exactly the limit could miss it by a binary fraction.
                    cpu_time=round(queue.max_cpu_time * 60 * power, 6) if queue.max_cpu_time else cpu_time,
                    minutes=queue.max_cpu_time or round(cpu_time / 60 / power, 6),
                    platforms=queue.platforms,
                    architectures=queue.architectures,
                    job_types=queue.job_types,
                    tags=frozenset((*element.tags, *queue.tags, *["WholeNode"] * whole_node)),
                    required_tags=frozenset((*element.required_tags, *queue.required_tags)),
                    processors=queue.processors or element.processors,
                    max_ram=queue.max_ram or element.max_ram,
                    owner_group=queue.owner_group,
                    limits={
                        element.site: settings.running_limits.get(element.site, {}),
                        element_name: element.running_limits,
                    },
                )
            )
    return queues


def objections(demand: Demand, queue: DescribedQueue) -> list[Reason]:
    """Return every rule that fails. Rules on the site's name are left to the placement."""
    return [*_sizes(demand, queue), *_lists(demand, queue), *_tags(demand, queue), *policy(demand, queue)]


def _sizes(demand: Demand, queue: DescribedQueue) -> Iterator[Reason]:
    if demand.minutes is None:
        asked, limit, unit = demand.needs.cpu_time, queue.cpu_time, "s of CPU time"
    else:
        asked, limit, unit = demand.minutes, queue.minutes, "minutes"
    if asked > limit:
        offer = f"allows {int(limit)}" if limit else "states no time limit, which counts as 0"
        yield Reason(
            "cpu_time", f"asks for {asked} {unit}; queue {queue.name} {offer}", shortfall(asked, limit)
        )
    if demand.cores > queue.processors:
        yield Reason(
            "processors",
            f"asks for {demand.cores} cores; queue {queue.name} has {queue.processors}",
            shortfall(demand.cores, queue.processors),
        )
    if demand.memory_mb > (memory_mb := queue.max_ram or DEFAULT_MAX_RAM):
        yield Reason(
            "memory",
            f"asks for {demand.memory_mb} MB; queue {queue.name} has {memory_mb}",
            shortfall(demand.memory_mb, memory_mb),
        )


def _lists(demand: Demand, queue: DescribedQueue) -> Iterator[Reason]:
    needs = demand.needs
    for rule, what, wanted, banned, offered in (
        ("grid_ce", "computing element", needs.grid_ces, needs.banned_grid_ces, (queue.element,)),
        ("platform", "platform", needs.platforms, needs.banned_platforms, queue.platforms),
        ("job_type", "job type", needs.job_types, needs.banned_job_types, queue.job_types),
        ("architecture", "architecture", demand.architectures, (), queue.architectures),
    ):
        if wanted and offered and set(wanted).isdisjoint(offered):
            yield Reason(
                rule, f"asks for {what} {some_of(wanted)}; queue {queue.name} has {some_of(offered)}"
            )
        if hit := set(banned).intersection(offered):
            yield Reason(f"banned_{rule}", f"bans {what} {some_of(hit)}, which queue {queue.name} has")


def _tags(demand: Demand, queue: DescribedQueue) -> Iterator[Reason]:
    tags = demand.tags
    if missing := [tag for tag in tags if not queue.offers(tag)]:
        yield Reason("tags", f"asks for tag {some_of(missing)}; queue {queue.name} has {some_of(queue.tags)}")
    if demand.cores > 1:
        tags.add(f"{demand.cores}Processors")
    if unasked := queue.required_tags - tags:
        yield Reason("required_tags", f"queue {queue.name} takes only jobs with tag {some_of(unasked)}")


def policy(demand: Demand, queue: DescribedQueue) -> Iterator[Reason]:
    """Check the owner group and the running limits. A slot's ad says nothing of these."""
    if queue.owner_group is not None and queue.owner_group not in demand.groups:
        yield Reason(
            "owner_group",
            f"queue {queue.name} is for group {queue.owner_group}; "
            f"the submitter's groups: {some_of(demand.groups)}",
        )
    stated = {
        "JobType": demand.needs.job_types,
        "Platform": demand.needs.platforms,
        "GridCE": demand.needs.grid_ces,
        "Tag": demand.needs.tags,
        "OwnerGroup": sorted(demand.groups),
    }
    closed = [
        f"{attribute} {value} at {place}"
        for place, limits in queue.limits.items()
        for attribute, by_value in limits.items()
        for value in stated[attribute]
        if by_value.get(value) == 0
    ]
    if closed:
        yield Reason("running_limit", f"the running limit is 0 for {some_of(closed)}")


def local_elements(settings: Settings) -> dict[str, ComputingElement]:
    """Return the local pool's computing elements, in the form of `sites.elements`; none for another pool."""
    return _described() if settings.uses_local_pool else {}


@cache
def _described() -> dict[str, ComputingElement]:
    [point] = distribution("crab-taskworker").entry_points.select(group="taskworker.local_sites")
    described: dict[str, ComputingElement] = point.load()()
    return described
