"""Sites, platforms and matching."""

from typing import Annotated

import msgspec

from worker.settings.base import Count, Positive, Seconds, Section

NAME = r"[A-Za-z0-9_][A-Za-z0-9_.:+@/-]{0,199}"
"""The pattern for the name of a site, a tag or the like. It has no comma, since ads list such names."""

Name = Annotated[str, msgspec.Meta(pattern=rf"^{NAME}\Z")]
"""For settings: text that matches NAME."""
Names = tuple[Name, ...]
Limits = dict[str, dict[str, Count]]
LIMITED = ("JobType", "Platform", "GridCE", "Tag", "OwnerGroup")


class OperatingSystem(Section, frozen=True):
    """What the first part of a SCRAM_ARCH means."""

    required_os: Name
    """The REQUIRED_OS ad."""
    major_versions: Annotated[tuple[Positive, ...], msgspec.Meta(min_length=1)]
    """Every version on which the programs run, for DESIRED_OpSysMajorVers."""
    opsys: Name = "LINUX"
    """The DESIRED_OpSyses ad."""


class Architecture(Section, frozen=True):
    """What the second part of a SCRAM_ARCH means."""

    required_arch: Name
    """The REQUIRED_ARCH ad."""
    runs_on: Names = ()
    """Every Arch on which the programs run, for DESIRED_Archs. By default only `required_arch`."""


class Queue(Section, frozen=True):
    """A batch queue in which pilots can start."""

    cpu_time: Count | None = None
    """The longest job, in seconds normalised to HEPSPEC06. With no limit stated, no job fits."""
    max_cpu_time: Positive | None = None
    """The longest job in minutes, in place of `cpu_time`."""
    si00: Positive | None = None
    """The power of a core, for `max_cpu_time`; 250 is one HEPSPEC06. By default `hepspec_per_core`."""
    platforms: Names = ()
    """Such as EL9. Empty: any."""
    architectures: Names = ()
    """Such as X86_64. Empty: any."""
    job_types: Names = ()
    """Empty: any. CRAB's tasks have the types Analysis and PrivateMC."""
    tags: Names = ()
    """What it offers, besides its computing element's tags. GPU requests need the tag GPU."""
    required_tags: Names = ()
    """It takes only jobs that ask for all of these."""
    processors: Positive | None = None
    """Cores per job. By default its computing element's."""
    max_ram: Positive | None = None
    """MB per job. By default its computing element's, or else 2048."""
    whole_node: bool | None = None
    """Whether a job can have a whole machine. By default its computing element's."""
    owner_group: str | None = None
    """It takes only jobs of this group."""


class ComputingElement(Section, frozen=True):
    """A computing element, through which pilots reach some of a site's queues."""

    site: Name
    """The site's name."""
    queues: dict[str, Queue]
    """By name."""
    tags: Names = ()
    """Added to each queue's."""
    required_tags: Names = ()
    """Added to each queue's."""
    processors: Positive = 1
    """The default for its queues."""
    max_ram: Positive | None = None
    """The default for its queues."""
    whole_node: bool = False
    """The default for its queues."""
    running_limits: Limits = {}
    """Such as { JobType = { User = 0 } }. A limit of 0 closes it to those jobs."""


class SiteSettings(Section, frozen=True):
    """Sites, platforms and matching."""

    catalog: str = "static"
    """The site catalogue plugin."""
    names: Names = ()
    """The static catalogue: all processing sites. While it is empty, no name is refused as unknown."""
    storage: dict[str, Names] = {}
    """The static catalogue: for each storage node, the sites that read from it. A site also reads from the
    node of its own name."""
    banned: Names = ()
    """The static catalogue: the global blacklist."""
    local_pool: bool = False
    """Whether `collector` is the pool that `run` and `up` start. They set this themselves."""
    run_everywhere_activities: tuple[str, ...] = ()
    """Activities that ignore the global blacklist, and whose whitelist overrides the data's location."""
    gpu_sites: Names | None = None
    """GPU jobs are limited to these sites. By default the slots decide."""
    operating_systems: dict[str, OperatingSystem] = {}
    """Added to the platform table, by the first part of SCRAM_ARCH."""
    architectures: dict[str, Architecture] = {}
    """Added to the platform table, by the second part of SCRAM_ARCH."""
    accounting_group: Annotated[str, msgspec.Meta(pattern=rf"^({NAME})?\Z")] = "analysis"
    """For users whom `accounting_groups` does not name. With "" their jobs have none."""
    accounting_groups: dict[Name, tuple[str, ...]] = {}
    """The logins or user groups in each accounting group, such as { highprio = ["alice"] }. The first match
    counts."""
    elements: dict[Name, ComputingElement] = {}
    """Queue descriptions, by computing element."""
    running_limits: dict[str, Limits] = {}
    """Limits for whole sites, by site name, in the form of a computing element's `running_limits`."""
    descriptions_complete: bool = False
    """Whether jobs can run only in live slots and described queues. Then a task that fits none is
    refused; otherwise it is warned."""
    hepspec_per_core: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    """Converts between normalised CPU time and wall time. A low value gives jobs more time."""
    survey_slots: bool = True
    """Whether the collector is asked for its slots. If not, `status` does not say why jobs match no slot."""
    slots_refresh_s: Seconds = 3600
    """How long a survey of the slots serves all workers. No task is refused without a new one."""
    max_surveys: Positive = 6
    """The most surveys of one collector within `slots_refresh_s`. Past it, a misfit is only warned."""
    collector_rest_s: Seconds = 900
    """After a survey has failed, no worker tries another for this long."""
    explain_idle_after_s: Seconds = 600
    """Jobs idle for this long are explained in `status`."""
    explain_interval_s: Seconds = 120
    """How often that explanation is brought up to date."""

    def __post_init__(self) -> None:
        tables = [*self.running_limits.values(), *(e.running_limits for e in self.elements.values())]
        for attribute in (attribute for table in tables for attribute in table):
            if attribute not in LIMITED:
                raise ValueError(f"running_limits can limit {', '.join(LIMITED)}, but not {attribute}")
