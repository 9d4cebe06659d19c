"""The settings tables of the plugins. Every command loads this module, so it imports no plugin."""

import glob
import os
from collections.abc import Iterable
from typing import Annotated

import msgspec

from worker.api import (
    CatalogChoice,
    Count,
    CredentialChoice,
    EventKind,
    HttpsUrl,
    NonNegative,
    PluginSettings,
    Positive,
    Seconds,
    Section,
)

Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]


class AutomaticSettings(Section, frozen=True):
    """Automatic splitting. Its minutes are `jobs.seconds_per_minute` long."""

    default_min: Positive = 480
    """The run time to aim for, if the task gives no unitsPerJob."""
    shortest_min: Positive = 180
    """A task that aims for less is refused."""
    probes: Positive = 5
    """Probe jobs per task."""
    probe_min: Positive = 15
    """A probe job is told to stop after this long."""
    fill: Fraction = 0.75
    """A processing job gets work for this fraction of the run time."""
    tail_fraction: Fraction = 0.2
    """A tail job gets work for this fraction of the run time."""
    shortest_tail_min: Positive = 45
    """A tail job gets work for at least this long."""
    overhead_min: Count = 60
    """Added to the run time that each job asks for."""
    max_output_mb: Positive = 5000
    """Jobs are made smaller if their output would be larger."""
    early_tails_above: Count = 100
    """With more processing jobs than this, tails also start when 50% and 80% of them have ended."""


class RecallSettings(Section, frozen=True):
    """Recall from tape. Nothing is recalled until `tiers`, `any_tier_tb` or `blocks_tb` allows it."""

    tiers: tuple[Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9-]+\Z")], ...] = ()
    """Data tiers, such as AOD, that are recalled at any size up to `max_tb`."""
    any_tier_tb: NonNegative = 0
    """Input smaller than this is recalled whatever its tier."""
    blocks_tb: NonNegative = 0
    """Blocks selected by `inputBlocks` or `userInputFiles` are recalled if their total is below this."""
    max_tb: NonNegative = 1000
    """Nothing larger is ever recalled."""
    per_user_tb: NonNegative = 100_000
    """A user's unfinished recalls must together stay below this."""
    max_days: Seconds = 15
    """A task that has waited this long fails."""
    keep_days: Seconds = 4
    """How long a rule lasts once its data has arrived."""
    interval_s: Seconds = 600
    """How often a waiting task polls its Rucio rule."""
    account: str = "crab_tape_recall"
    """The Rucio account that makes, changes and deletes these rules for users."""
    destinations: str = r"(tier=1|tier=2)&rse_type=DISK\cms_type=test\cms_type=temp"
    """Rucio's expression for the storage nodes to recall to."""
    from_us_tape: str = "&(country=US)"
    """Appended to `destinations` if only one tape site has the input, and its name contains _US_."""
    from_other_tape: str = r"\country=US\country=BR\country=RU\country=UA"
    """Appended to `destinations` if only one tape site has the input, and it is outside the US."""
    spare_tapes: tuple[str, ...] = ("T1_RU_JINR_Tape",)
    """Tape sites that are not counted for `from_us_tape` and `from_other_tape` if another has the input."""
    avoided: tuple[str, ...] = ("T2_IN_TIFR", "T2_PL_Swierk")
    """Storage nodes never to recall to."""
    min_node_tb: NonNegative = 1000
    """Recall only to storage nodes whose `static` usage in Rucio is above this. 0 allows every node."""

    @property
    def enabled(self) -> bool:
        return bool(self.tiers or self.any_tier_tb or self.blocks_tb)


class PinSettings(Section, frozen=True):
    """The Rucio rule that keeps a task's input on disk."""

    enabled: bool = True
    """Whether input is pinned."""
    account: str = "crab_input"
    """The Rucio account that owns these rules."""
    nodes: str = "rse_type=DISK"
    """Rucio's expression for the storage nodes that keep one copy, for `limits.lifetime_days`."""
    miniaod_nodes: str = "keep_miniaod=True"
    """Replaces `nodes` for a whole dataset with MINIAOD in its name."""
    miniaod_copies: Positive = 2
    """How many copies of such a MINIAOD dataset are kept."""
    miniaod_days: Seconds = 180
    """How long the copies of such a MINIAOD dataset are kept."""


class DataSettings(CatalogChoice, PluginSettings, frozen=True):
    """Data discovery and splitting."""

    table = "data"
    published = ("catalog", "file_catalog", "list_catalog", "automatic")

    dbs_instances: dict[str, HttpsUrl] = {}
    """The only DBS readers that are ever called, by name: global = "https://.../dbs/prod/global/DBSReader".
    A task's `inputDBS` picks one; by default `global`."""
    rucio_url: HttpsUrl | None = None
    """The Rucio server."""
    rucio_auth_url: HttpsUrl | None = None
    """Rucio's authentication server, if it differs from `rucio_url`."""
    rucio_account: str = "crab_server"
    """The Rucio account of the service's certificate."""
    rucio_scope: str = "cms"
    """The Rucio scope of datasets and blocks."""
    rucio_weight: str = "dm_weight"
    """The RSE attribute that Rucio uses as the weight of a storage node in a recall or pin; "" for none."""
    ignored_storage: tuple[str, ...] = ("T3_CH_CERN_OpenData", "T3_CH_CERNBOX")
    """Storage nodes that jobs cannot read from."""
    concurrent_requests: Positive = 8
    """How many requests to DBS and Rucio one task may make at the same time."""
    request_deadline_s: Seconds = 300
    """A request fails if its reply is not complete after this long."""
    max_block_lumis: Positive = 100_000
    """A task that needs the lumis of a larger block is refused."""
    recall: RecallSettings = RecallSettings()
    pin: PinSettings = PinSettings()
    automatic: AutomaticSettings = AutomaticSettings()


class CricSettings(PluginSettings, frozen=True):
    """CRIC and the global blacklist, for `sites.catalog = "cric"`."""

    table = "cric"

    url: HttpsUrl | None = None
    """The CRIC server, such as https://cms-cric.cern.ch."""
    blacklist_url: HttpsUrl | None = None
    """The URL of a JSON list of sites, in which the value `not_usable` bans a site. Without this URL, no
    site is banned."""
    refresh_s: Seconds = 3600
    """How long CRIC's site lists are cached. During an outage they are used for longer."""
    blacklist_refresh_s: Seconds = 900
    """How long the blacklist is cached."""
    retry_s: Seconds = 60
    """How long to wait after a failed request before the next one. The cached list is used meanwhile."""
    request_deadline_s: Seconds = 30
    """A request fails if its reply is not complete after this long."""


class CredentialSettings(CredentialChoice, PluginSettings, frozen=True):
    """Users' credentials."""

    table = "credentials"

    proxy_file: str | None = None
    """For `file`: the proxy, with {user} for the login. Without {user}, all users' jobs get the same one."""
    myproxy_server: str | None = None
    """For `myproxy`: the server, as host[:port]. The worker shows it the certificate in [tls]."""
    hours: Positive = 168
    """The lifetime to ask MyProxy for."""
    subjects: dict[str, str] = {}
    """The DN of each login. It is needed for tasks that come from a file, since those carry no DN."""
    vo: str = "cms"
    """The VO of a task that names none. With "", such a task's proxy gets no VOMS attributes."""
    vomses: str | None = None
    """The file or folder that lists the VOMS servers. By default /etc/vomses."""
    voms_folder: str | None = None
    """The folder of files that identify the VOMS servers. By default /etc/grid-security/vomsdir."""
    folder: str | None = None
    """Where each worker keeps the proxies that it has fetched. By default `proxies` in `home`."""
    cache_s: NonNegative = 600
    """How long a fetched proxy is used before MyProxy is asked again."""
    timeout_s: Seconds = 60
    """The time limit for one call to MyProxy or VOMS."""

    def __post_init__(self) -> None:
        if self.plugin == "file" and not self.proxy_file:
            raise ValueError("the plugin file needs proxy_file")
        if self.plugin == "myproxy" and not self.myproxy_server:
            raise ValueError("the plugin myproxy needs myproxy_server")
        if self.plugin == "myproxy" and self.hours <= self.min_hours:
            raise ValueError("hours must be more than min_hours")

    def private_files(self) -> Iterable[str | None]:
        pattern = glob.escape(os.path.expanduser(self.proxy_file or "")).replace("{user}", "*")
        return self.folder, self.proxy_file, *glob.glob(pattern)


class JdlSettings(PluginSettings, frozen=True):
    """DIRAC-style JDL files."""

    table = "jdl"
    published = (
        *("job_types", "default_cpu_time", "cpu_time_bounds", "default_priority", "priority_bounds"),
        *("processor_bounds", "default_memory_mb", "max_input_data", "max_expanded_mb"),
    )

    job_types: tuple[str, ...] = ("User", "Test")
    """The values that JobType may have. An empty list allows any."""
    default_cpu_time: Positive = 86400
    """The CPUTime of a job that gives none."""
    cpu_time_bounds: tuple[Positive, Positive] = (100, 500_000)
    """The lowest and the highest CPUTime."""
    default_priority: Count = 1
    """The Priority of a job that gives none."""
    priority_bounds: tuple[Count, Count] = (0, 10)
    """The lowest and the highest Priority."""
    processor_bounds: tuple[Positive, Positive] = (1, 1024)
    """The lowest and the highest number of processors."""
    default_memory_mb: Positive = 2000
    """The memory of a job that gives none."""
    max_input_data: Count = 499
    """The most files in one job's InputData."""
    max_expanded_mb: Positive = 50
    """The limit on the text of all jobs together, once the parameters are filled in."""

    def __post_init__(self) -> None:
        for name in ("cpu_time_bounds", "priority_bounds", "processor_bounds"):
            lowest, highest = getattr(self, name)
            if lowest > highest:
                raise ValueError(f"{name} must be [lowest, highest]")


class TaskFileSettings(PluginSettings, frozen=True):
    """How commands read task files. Workers never read one."""

    table = "task_files"

    run_python: bool = True
    """Whether a `crabConfig.py`, or the file in `psetName`, may be run. It runs with the caller's rights, so
    switch this off where commands are run with the service's secrets."""
    time_limit_s: Seconds = 300
    """The time limit for running such a file."""


class WebhookSettings(PluginSettings, frozen=True):
    """The listener that posts each event as JSON."""

    table = "webhook"

    url: Annotated[str, msgspec.Meta(pattern=r"^https?://[^/\s]")] | None = None
    """The URL to post to. Without it, nothing is posted."""
    secret: str | None = None
    """Signs each body: the header X-Taskworker-Signature is `sha256=` and its HMAC in hex."""
    events: tuple[EventKind, ...] = tuple(EventKind)
    """The kinds of event to post."""
    timeout_s: Seconds = 10
    """A call fails if the server sends nothing for this long."""
