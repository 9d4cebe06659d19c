"""The local pool's sites: one table gives the startd's configuration and the queue descriptions.

The slots advertise fixed sizes and not the real ones, so the pool is the same on every machine.
"""

import platform
from dataclasses import dataclass

from worker.settings.sites import ComputingElement, Queue


@dataclass(frozen=True)
class LocalSite:
    """A site with one partitionable slot."""

    name: str
    cores: int
    memory_mb: int
    minutes: int = 10_000
    systems: tuple[int, ...] = (6, 7, 8, 9, 10)
    microarch: int = 4
    gpus: int = 0
    tags: tuple[str, ...] = ()

    @property
    def element(self) -> str:
        return f"ce.{self.name.rpartition('_')[2].lower()}.test"

    @property
    def platforms(self) -> tuple[str, ...]:
        return tuple(f"EL{version}" for version in self.systems)


LOCAL_SITES = (
    LocalSite("T3_XX_Local", cores=8, memory_mb=20_000, tags=("WholeNode",)),
    LocalSite("T2_XX_Small", cores=1, memory_mb=3000, minutes=1440, systems=(7, 8), microarch=2),
    LocalSite("T2_XX_Gpu", cores=4, memory_mb=10_000, systems=(8, 9), gpus=1, tags=("GPU",)),
    LocalSite("T2_US_Demo", cores=3, memory_mb=6000, systems=(9,), microarch=3, tags=("SSD",)),
    LocalSite("T1_XX_Tape", cores=2, memory_mb=4000),
)
SITE_DISK_KB = 200 << 20

# What condor_gpu_discovery would print, as one argument of printf: no blanks, and \042 for a double quote.
_GPU_INVENTORY = (
    r"DetectedGPUs=\042GPU-pretend\042\n"
    r"GPU_pretend=[id=\042GPU-pretend\042;Capability=8.0;GlobalMemoryMb=16000;MaxSupportedVersion=12040]\n"
)

# As in a glideinWMS pool, the slot's START checks the job's attributes. A job without them runs anywhere.
_CONDITIONS = (
    "TARGET.DESIRED_SITES is undefined || stringListMember(GLIDEIN_CMSSite, TARGET.DESIRED_SITES)",
    "TARGET.DESIRED_OpSyses is undefined || stringListMember(OpSys, TARGET.DESIRED_OpSyses)",
    "TARGET.DESIRED_OpSysMajorVers is undefined "
    "|| stringListsIntersect(OfferedOpSysMajorVers, TARGET.DESIRED_OpSysMajorVers)",
    "TARGET.DESIRED_Archs is undefined || stringListMember(Arch, TARGET.DESIRED_Archs)",
    "TARGET.REQUIRED_MINIMUM_MICROARCH is undefined || TARGET.REQUIRED_MINIMUM_MICROARCH <= MicroarchLevel",
    "TARGET.MaxWallTimeMins is undefined || TARGET.MaxWallTimeMins <= OfferedWallTimeMins",
)
START = " && ".join(f"({condition})" for condition in _CONDITIONS)


def slot_config() -> str:
    """Return the startd's part of the HTCondor configuration."""
    lines = [
        f"NUM_CPUS = {sum(site.cores for site in LOCAL_SITES)}",
        f"MEMORY = {sum(site.memory_mb for site in LOCAL_SITES)}",
        f"DISK = {len(LOCAL_SITES) * SITE_DISK_KB}",
        "RUNBENCHMARKS = false",
        # By default requests are rounded up, and a job that matches a slot exactly could not claim it.
        "MODIFY_REQUEST_EXPR_REQUESTMEMORY = RequestMemory",
        f"MACHINE_RESOURCE_INVENTORY_GPUs = /usr/bin/printf {_GPU_INVENTORY}",
        f"START = {START}",
        f"STARTD_ATTRS = $(STARTD_ATTRS) {' '.join(_attributes(LOCAL_SITES[0]))}",
    ]
    for number, site in enumerate(LOCAL_SITES, 1):
        lines += [
            f"SLOT_TYPE_{number} = cpus={site.cores}, memory={site.memory_mb}, GPUs={site.gpus}",
            f"SLOT_TYPE_{number}_PARTITIONABLE = true",
            f"NUM_SLOTS_TYPE_{number} = 1",
            *(f"SLOT_TYPE_{number}_{name} = {value}" for name, value in _attributes(site).items()),
        ]
    return "\n".join(lines) + "\n"


def _attributes(site: LocalSite) -> dict[str, str]:
    return {
        "GLIDEIN_CMSSite": f'"{site.name}"',
        "OfferedOpSysMajorVers": f'"{",".join(map(str, site.systems))}"',
        "OfferedWallTimeMins": str(site.minutes),
        "MicroarchLevel": str(site.microarch),
        "QueueGridCE": f'"{site.element}"',
        "QueuePlatforms": f'"{",".join(site.platforms)}"',
        "QueueProcessors": str(site.cores),
        "QueueTags": f'"{",".join(site.tags)}"',
    }


def local_elements() -> dict[str, ComputingElement]:
    """Return the same sites as queue descriptions, for use while the pool is not running."""
    machine = platform.machine()
    return {
        site.element: ComputingElement(
            site=site.name,
            tags=site.tags,
            processors=site.cores,
            max_ram=site.memory_mb,
            queues={
                "local": Queue(
                    max_cpu_time=site.minutes,
                    platforms=site.platforms,
                    architectures=("X86_64" if machine == "x86_64" else machine,),
                )
            },
        )
        for site in LOCAL_SITES
    }
