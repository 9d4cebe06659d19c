"""The submit commands for GPUs, accounting, sites and a JDL job's needs."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from worker.errors import Refuse, quoted
from worker.model.ads import Expr, Value
from worker.model.needs import QueueNeeds
from worker.model.request import GpuRequest, Submitter
from worker.settings.sites import SiteSettings
from worker.sites.placement.site_lists import SiteChoice, as_regexp
from worker.sites.queues import size_of_tag

SITE = "TARGET.GLIDEIN_CMSSite"


@dataclass(frozen=True)
class Wishes:
    """Commands, and the conditions that they add to `requirements`."""

    commands: dict[str, Value] = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)
    """Our own text. Whatever comes from a user is in an attribute to which they refer."""


def gpu_commands(gpu: GpuRequest | None) -> dict[str, Value]:
    if gpu is None:
        return {}
    lowest = _version(gpu.min_capability, "GPUMinimumCapability")
    highest = _version(gpu.max_capability, "GPUMaximumCapability")
    if lowest and highest and float(lowest.text) > float(highest.text):
        raise Refuse(f"GPUMinimumCapability {lowest.text} is above GPUMaximumCapability {highest.text}.")
    if (gpu.memory_mb or 0) < 0:
        raise Refuse(f"GPUMemoryMB cannot be negative, but is {gpu.memory_mb}.")
    if lowest is None and gpu != GpuRequest():
        lowest = Expr("0.0")
    commands: dict[str, Value] = {"MY.RequiresGPU": 1, "request_gpus": 1}
    for attribute, command, value in (
        ("GPUMemoryMB", "gpus_minimum_memory", gpu.memory_mb or None),
        ("GPUMinimumCapability", "gpus_minimum_capability", lowest),
        ("GPUMaximumCapability", "gpus_maximum_capability", highest),
        ("GPURuntime", "gpus_minimum_runtime", _version(gpu.runtime, "GPURuntime")),
    ):
        if value is not None:
            commands |= {f"MY.DESIRED_{attribute}": value, command: value}
    return commands


def _version(text: str | None, name: str) -> Expr | None:
    """Return major.minor. HTCondor knows no third part, and as a float 12.10 would become 12.1."""
    if not text:
        return None
    match = re.fullmatch(r"([0-9]{1,3})(?:\.([0-9]{1,2})(?:\.[0-9]+)?)?", text.strip())
    if not match:
        raise Refuse(f'{name} must be a version such as "7.5", not {quoted(text, 100)}.')
    return Expr(f"{int(match[1])}.{int(match[2] or 0)}")


def proven_groups(user: Submitter, groups: Collection[str]) -> frozenset[str]:
    """Anybody can write any voGroup. It counts if `groups`, which the worker found, has it under a VO."""
    under_a_vo = {group.split("/", 2)[2] for group in groups if re.match("/[^/]+/", group)}
    claimed = user.group or ""
    return frozenset((*groups, *([claimed] if claimed.strip("/") in under_a_vo else [])))


def accounting_commands(user: str, groups: Collection[str], settings: SiteSettings) -> dict[str, Value]:
    chosen = (name for name, members in settings.accounting_groups.items() if {user, *groups} & set(members))
    return {
        "accounting_group": next(chosen, settings.accounting_group),
        # To HTCondor a dot begins a subgroup, and an @ a domain.
        "accounting_group_user": re.sub(r"[^A-Za-z0-9_-]", "_", user),
    }


def site_wishes(choice: SiteChoice, *, enforce: bool) -> Wishes:
    """A CMS pool reads DESIRED_SITES by itself. For any other, `enforce` puts it in the requirements."""
    if choice.sites is None:
        return pattern_wishes(
            choice.whitelist, [*choice.bans, *(() if choice.whitelist else choice.blacklist)]
        )
    unnamed = "" if choice.whitelist else f"{SITE} is undefined || "
    conditions = [f"{unnamed}stringListMember({SITE}, MY.DESIRED_SITES)"] if enforce else []
    return Wishes({"MY.DESIRED_SITES": ",".join(choice.sites)}, conditions)


def pattern_wishes(wanted: Collection[str], unwanted: Collection[str]) -> Wishes:
    wishes = Wishes()
    if wanted:
        wishes.commands["MY.CRAB_WantedSites"] = as_regexp(wanted)
        wishes.conditions.append(f"regexp(MY.CRAB_WantedSites, {SITE})")
    if unwanted:
        wishes.commands["MY.CRAB_UnwantedSites"] = as_regexp(unwanted)
        wishes.conditions.append(f"{SITE} is undefined || !regexp(MY.CRAB_UnwantedSites, {SITE})")
    return wishes


def queue_wishes(needs: QueueNeeds, cores: int) -> Wishes:
    """Apply the queue rules to slots, which name their queue's properties in Queue* attributes."""
    wishes = Wishes({"MY.CRAB_CPUTime": needs.cpu_time})
    for name, offered, wanted, banned in (
        ("GridCEs", "TARGET.QueueGridCE", needs.grid_ces, needs.banned_grid_ces),
        ("Platforms", "TARGET.QueuePlatforms", needs.platforms, needs.banned_platforms),
        ("JobTypes", "TARGET.QueueJobTypes", needs.job_types, needs.banned_job_types),
    ):
        for attribute, values, sign in ((f"DESIRED_{name}", wanted, ""), (f"CRAB_Banned{name}", banned, "!")):
            if values:
                wishes.commands[f"MY.{attribute}"] = ",".join(values)
                wishes.conditions.append(
                    f"{offered} is undefined || {sign}stringListsIntersect(MY.{attribute}, {offered})"
                )
    sizes = [size for tag in needs.tags if (size := size_of_tag(tag))]
    tags = {tag for tag in needs.tags if not size_of_tag(tag)} | (
        {"WholeNode"} if needs.whole_node else set()
    )
    if tags:
        wishes.commands["MY.DESIRED_Tags"] = ",".join(sorted(tags))
        wishes.conditions.append(
            "TARGET.QueueTags isnt undefined && stringListSubsetMatch(MY.DESIRED_Tags, TARGET.QueueTags)"
        )
    if "GPU" in tags:  # HTCondor hides a slot's GPUs from a job that has not asked for one.
        wishes.commands.update(gpu_commands(GpuRequest()))
    for index, resource in enumerate(("Cpus", "Memory")):
        if least := max((size[index] for size in sizes), default=0):
            wishes.commands[f"MY.DESIRED_Slot{resource}"] = least
            wishes.conditions.append(f"TARGET.TotalSlot{resource} >= MY.DESIRED_Slot{resource}")
    if needs.whole_node:
        # Not TotalSlotCpus: a schedd would then use whatever part of a node it has already claimed.
        node = "TARGET.QueueProcessors ?: TARGET.TotalCpus ?: 0"
        wishes.commands["request_cpus"] = Expr(f"max({{{cores}, {node}}})")
    elif needs.max_cores and needs.max_cores > cores:
        wishes.commands["request_cpus"] = Expr(
            f"max({{{cores}, min({{{needs.max_cores}, TARGET.Cpus ?: 0}})}})"
        )
    return wishes
