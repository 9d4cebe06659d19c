"""The submit commands for GPUs, accounting, sites and a JDL job's needs."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from worker.errors import Refuse, quoted
from worker.model.ads import Expr, Value
from worker.model.jobs import QueueNeeds
from worker.model.request import GpuRequest, Submitter
from worker.settings.sites import SiteSettings
from worker.sites.queues import size_of_tag
from worker.sites.site_lists import SiteChoice, as_regexp

SITE = "TARGET.GLIDEIN_CMSSite"


@dataclass(frozen=True)
class Requirements:
    """Commands, and the conditions that they add to `requirements`."""

    commands: dict[str, Value] = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)
    """Only our own text. A user's values go into attributes, to which the conditions refer."""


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
    """Return the user's groups. Anybody can claim a voGroup, so it counts only if it is among `groups`."""
    under_a_vo = {group.split("/", 2)[2] for group in groups if re.match("/[^/]+/", group)}
    claimed = user.group or ""
    return frozenset((*groups, *([claimed] if claimed.strip("/") in under_a_vo else [])))


def accounting_commands(user: str, groups: Collection[str], settings: SiteSettings) -> dict[str, Value]:
    chosen = (name for name, members in settings.accounting_groups.items() if {user, *groups} & set(members))
    if not (group := next(chosen, settings.accounting_group)):
        return {}
    return {
        "accounting_group": group,
        # To HTCondor a dot begins a subgroup, and an @ a domain.
        "accounting_group_user": re.sub(r"[^A-Za-z0-9_-]", "_", user),
    }


def container_commands(image: str | None) -> dict[str, Value]:
    """The image is never transferred. Nodes read it from a shared disk, or pull it from its registry."""
    return {"container_image": image, "transfer_container": False} if image else {}


def site_requirements(choice: SiteChoice, *, enforce: bool) -> Requirements:
    """A CMS pool reads DESIRED_SITES by itself. For any other, `enforce` puts it in the requirements."""
    if choice.sites is None:
        return pattern_requirements(
            choice.whitelist, [*choice.bans, *(() if choice.whitelist else choice.blacklist)]
        )
    unnamed = "" if choice.whitelist else f"{SITE} is undefined || "
    conditions = [f"{unnamed}stringListMember({SITE}, MY.DESIRED_SITES)"] if enforce else []
    return Requirements({"MY.DESIRED_SITES": ",".join(choice.sites)}, conditions)


def pattern_requirements(wanted: Collection[str], unwanted: Collection[str]) -> Requirements:
    required = Requirements()
    if wanted:
        required.commands["MY.CRAB_WantedSites"] = as_regexp(wanted)
        required.conditions.append(f"regexp(MY.CRAB_WantedSites, {SITE})")
    if unwanted:
        required.commands["MY.CRAB_UnwantedSites"] = as_regexp(unwanted)
        required.conditions.append(f"{SITE} is undefined || !regexp(MY.CRAB_UnwantedSites, {SITE})")
    return required


def queue_requirements(needs: QueueNeeds, cores: int, *, slots_have_tags: bool = True) -> Requirements:
    """Apply the queue rules to slots, which name their queue's properties in Queue* attributes."""
    required = Requirements({"MY.CRAB_CPUTime": needs.cpu_time})
    for name, offered, wanted, banned in (
        ("GridCEs", "TARGET.QueueGridCE", needs.grid_ces, needs.banned_grid_ces),
        ("Platforms", "TARGET.QueuePlatforms", needs.platforms, needs.banned_platforms),
        ("JobTypes", "TARGET.QueueJobTypes", needs.job_types, needs.banned_job_types),
    ):
        for attribute, values, sign in ((f"DESIRED_{name}", wanted, ""), (f"CRAB_Banned{name}", banned, "!")):
            if values:
                required.commands[f"MY.{attribute}"] = ",".join(values)
                required.conditions.append(
                    f"{offered} is undefined || {sign}stringListsIntersect(MY.{attribute}, {offered})"
                )
    sizes = [size for tag in needs.tags if (size := size_of_tag(tag))]
    tags = {tag for tag in needs.tags if not size_of_tag(tag)} | (
        {"WholeNode"} if needs.whole_node else set()
    )
    if tags:
        required.commands["MY.DESIRED_Tags"] = ",".join(sorted(tags))
    if tags and slots_have_tags:
        required.conditions.append(
            "TARGET.QueueTags isnt undefined && stringListSubsetMatch(MY.DESIRED_Tags, TARGET.QueueTags)"
        )
    if "GPU" in tags:  # HTCondor hides a slot's GPUs from a job that has not asked for one.
        required.commands.update(gpu_commands(GpuRequest()))
    for index, resource in enumerate(("Cpus", "Memory")):
        if least := max((size[index] for size in sizes), default=0):
            required.commands[f"MY.DESIRED_Slot{resource}"] = least
            required.conditions.append(f"TARGET.TotalSlot{resource} >= MY.DESIRED_Slot{resource}")
    if needs.whole_node:
        # Not TotalSlotCpus: a schedd would then use whatever part of a node it has already claimed.
        node = "TARGET.QueueProcessors ?: TARGET.TotalCpus ?: 0"
        required.commands["request_cpus"] = Expr(f"max({{{cores}, {node}}})")
    elif needs.max_cores and needs.max_cores > cores:
        required.commands["request_cpus"] = Expr(
            f"max({{{cores}, min({{{needs.max_cores}, TARGET.Cpus ?: 0}})}})"
        )
    return required
