"""The platform table: turns SCRAM_ARCH into ads that a slot can match without parsing them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from worker.condor.extra_jdl import ExtraJdl
from worker.errors import Refuse, quoted
from worker.model.ads import Value
from worker.settings.sites import Architecture, OperatingSystem, SiteSettings

T = TypeVar("T")

OPERATING_SYSTEMS = {
    "slc5": OperatingSystem("rhel6", (5, 6)),
    "slc6": OperatingSystem("rhel6", (6,)),
    "slc7": OperatingSystem("rhel7", (7,)),
    **dict.fromkeys(("el8", "cc8", "cs8", "alma8"), OperatingSystem("rhel8", (8,))),
    **dict.fromkeys(("el9", "cs9"), OperatingSystem("rhel9", (9,))),
}
ARCHITECTURES = {
    "amd64": Architecture("X86_64"),
    "ia32": Architecture("X86_64", runs_on=("INTEL", "X86_64")),
    "aarch64": Architecture("aarch64"),
    "ppc64le": Architecture("ppc64le"),
}
_CMSSW_MICROARCH = 2


@dataclass(frozen=True)
class Platform:
    """What a job needs of a node. An empty part is no restriction."""

    required_os: str = "any"
    opsys: str | None = None
    major_versions: tuple[int, ...] = ()
    required_arch: str | None = None
    archs: tuple[str, ...] = ()

    @property
    def queue_platforms(self) -> tuple[str, ...]:
        """Its names in queue descriptions."""
        return tuple(f"EL{version}" for version in self.major_versions)

    @property
    def ads(self) -> dict[str, Value]:
        ads = {
            "MY.REQUIRED_OS": self.required_os,
            "MY.REQUIRED_ARCH": self.required_arch,
            "MY.DESIRED_OpSyses": self.opsys,
            "MY.DESIRED_OpSysMajorVers": ",".join(map(str, self.major_versions)),
            "MY.DESIRED_Archs": ",".join(self.archs),
        }
        return {name: value for name, value in ads.items() if value}


def platform_of(scram_arch: str, settings: SiteSettings) -> Platform:
    systems = _by_lower_case(OPERATING_SYSTEMS | settings.operating_systems)
    architectures = _by_lower_case(ARCHITECTURES | settings.architectures)
    system, architecture, *_ = (*scram_arch.strip().lower().split("_"), "")
    if system not in systems or architecture not in architectures:
        raise Refuse(
            f"scramArch {quoted(scram_arch, 100)} is not a known platform. It has the form "
            f"<system>_<architecture>_<compiler>; known systems are {', '.join(sorted(systems))}, "
            f"and known architectures {', '.join(sorted(architectures))}.",
            "unknown_platform",
        )
    os, cpu = systems[system], architectures[architecture]
    archs = cpu.runs_on or (cpu.required_arch,)
    return Platform(os.required_os, os.opsys, os.major_versions, cpu.required_arch, archs)


def overridden(platform: Platform, extra: ExtraJdl, settings: SiteSettings) -> tuple[Platform, list[str]]:
    """Adapt the platform to the platform ads that the user has set. Otherwise they could contradict ours."""
    warnings = []
    if (wanted := extra.names("REQUIRED_OS")) and wanted != (platform.required_os,):
        systems = (OPERATING_SYSTEMS | settings.operating_systems).values()
        versions = {system.required_os: system.major_versions for system in systems}
        if unknown := sorted(set(wanted) - {*versions, "any"}):
            warnings.append(
                f"REQUIRED_OS names {', '.join(unknown)[:100]}, which is none of any, {', '.join(versions)}. "
                "The jobs may stay idle."
            )
        known = {version for name in wanted for version in versions.get(name, ())}
        platform = replace(
            platform, major_versions=() if unknown or "any" in wanted else tuple(sorted(known))
        )
    if numbers := [
        word for word in extra.names("DESIRED_OpSysMajorVers") if re.fullmatch("[0-9]{1,3}", word)
    ]:
        platform = replace(platform, major_versions=tuple(map(int, numbers)))
    if archs := extra.names("DESIRED_Archs") or extra.names("REQUIRED_ARCH"):
        platform = replace(platform, archs=archs)
    return platform, warnings


def microarch_level(name: str | None) -> int | None:
    """Return N for x86-64-vN, 0 for "any", and None for a name that means nothing."""
    if name is None:
        return _CMSSW_MICROARCH
    match = re.fullmatch(r"any|x86[-_]64[-_]v([0-9])", name.strip().lower())
    return int(match[1] or 0) if match else None


def _by_lower_case(table: Mapping[str, T]) -> dict[str, T]:
    return {name.lower(): entry for name, entry in table.items()}
