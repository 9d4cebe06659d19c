"""All the settings as one record, with the tables that plugins declare."""

from contextlib import suppress
from importlib.metadata import distribution, entry_points
from pathlib import Path
from typing import Literal, TypeVar, cast

import msgspec

from worker.errors import Refuse, SettingsError
from worker.reading import convert
from worker.settings.base import Count, NonNegative, PluginSettings, Section
from worker.settings.core import (
    AccessSettings,
    CatalogChoice,
    CertificateSettings,
    ChainSettings,
    CredentialChoice,
    EngineSettings,
    ExtraJdlSettings,
    HookSettings,
    JobSettings,
    LimitSettings,
    MonitoringSettings,
    RetryPolicy,
    ScheddSettings,
    StorageSettings,
)
from worker.settings.sites import SiteSettings
from worker.settings.stageout import StageOutSettings
from worker.settings.task_defaults import TaskDefaults

GROUP = "taskworker.settings"
S = TypeVar("S", bound=Section)


def with_shipped_tables(core: type[S]) -> type[S]:
    """Add a field to Settings for each plugin that we ship, so that its table is at the top level.

    The field makes every command check the table's keys. Code reads it with `settings.of`. Only our own entry
    points are loaded, because every command waits for this.
    """
    points = distribution("crab-taskworker").entry_points.select(group=GROUP)
    fields = [(point.name, kind := point.load(), kind()) for point in points]
    namespace = {"__doc__": core.__doc__}
    whole = msgspec.defstruct(
        core.__name__, fields, bases=(core,), module=core.__module__, namespace=namespace
    )
    return cast(type[S], whole)


def declared_table(name: str) -> object:
    """Return the class of `[plugins.<name>]`, if an installed plugin declares one that can be loaded."""
    for point in entry_points(group=GROUP):
        if point.name.lower() == name:
            with suppress(Exception):  # a worker reports it when it checks its plugins
                return point.load()
    return None


P = TypeVar("P", bound=PluginSettings)


@with_shipped_tables
class Settings(Section, frozen=True):
    """The service as a whole."""

    home: str = "~/.local/state/taskworker"
    """The local state folder."""
    pool: Literal["private", "existing"] = "private"
    """With "existing", jobs go to the pool that `condor_submit` uses on this machine, some defaults differ,
    and commands start Redis and a worker in the background. If neither this nor `redis_url` is set, a command
    uses the pool of the home's latest task."""
    name: str = "taskworker"
    """The service's name, in the CRAB_TaskWorker ad and at its front ends. The same on all its workers."""
    contact: str = "the operators of this TaskWorker"
    """Whom users are told to write to when the service is at fault."""
    redis_url: str | None = None
    """redis://, rediss://, unix://, redis+sentinel:// or rediss+sentinel://. Without it, `run` and `up` start
    a Redis."""
    collector: str | None = None
    """host[:port], or several with commas. Without it, `run` and `up` start a pool."""
    condor_config: str | None = None
    """The HTCondor client configuration, if not the one that HTCondor finds by itself."""
    artifacts_url: str | None = None
    """A folder or an fsspec URL such as s3://bucket/prefix. By default `artifacts` in `home`."""
    log_level: str = "info"
    """debug, info, warning or error."""
    max_retry: Count = 4
    """Retries of an action after its first try; for DagmanSubmitter, per schedd."""
    retry_interval: tuple[NonNegative, ...] = (30, 60, 120, 0)
    """Seconds before each retry: as many values as `max_retry`."""
    retries: dict[str, RetryPolicy] = {}
    """`max_retry` and `retry_interval` for single actions, by name."""
    plugins: dict[str, dict[str, object]] = {}
    """A table for each third-party plugin."""
    front_end: str = "crabserver"
    """The front end of `taskworker.enqueue` and `taskworker web`, unless they name another."""
    chains: ChainSettings = ChainSettings()
    hooks: HookSettings = HookSettings()
    engine: EngineSettings = EngineSettings()
    storage: StorageSettings = StorageSettings()
    schedds: ScheddSettings = ScheddSettings()
    limits: LimitSettings = LimitSettings()
    jobs: JobSettings = JobSettings()
    extra_jdl: ExtraJdlSettings = ExtraJdlSettings()
    access: AccessSettings = AccessSettings()
    tls: CertificateSettings = CertificateSettings()
    data: CatalogChoice = CatalogChoice()
    sites: SiteSettings = SiteSettings()
    credentials: CredentialChoice = CredentialChoice()
    stageout: StageOutSettings = StageOutSettings()
    monitoring: MonitoringSettings = MonitoringSettings()
    task_defaults: TaskDefaults = TaskDefaults()

    def __post_init__(self) -> None:
        RetryPolicy(self.max_retry, self.retry_interval)
        if self.log_level.lower() not in ("debug", "info", "warning", "error"):
            raise ValueError("log_level must be debug, info, warning or error")

    @property
    def whole_home(self) -> Path:
        return Path(self.home).expanduser().absolute()

    @property
    def home_path(self) -> Path:
        """The state folder. For an existing pool it is `existing-pool` in `home`."""
        return self.whole_home / "existing-pool" if self.uses_existing_pool else self.whole_home

    @property
    def fetched_tokens(self) -> Path | None:
        """The folder for the tokens that are fetched from an existing pool."""
        return self.home_path / "tokens" if self.uses_existing_pool else None

    @property
    def uses_existing_pool(self) -> bool:
        return self.pool == "existing"

    @property
    def runs_in_background(self) -> bool:
        """Whether commands start Redis and a worker in the background."""
        return self.uses_existing_pool and not self.redis_url

    @property
    def uses_local_pool(self) -> bool:
        return not self.uses_existing_pool and (self.collector is None or self.sites.local_pool)

    @property
    def is_personal(self) -> bool:
        """Whether this is one user's own service. What only the grid offers is then ignored, not refused."""
        return self.uses_local_pool or self.uses_existing_pool

    @property
    def ignores_sites(self) -> bool:
        """An existing pool has no grid sites, unless the settings name some."""
        sites = self.sites
        return self.uses_existing_pool and not (sites.names or sites.elements or sites.catalog != "static")

    def of(self, kind: type[P]) -> P:
        """Return the settings that a plugin has declared."""
        if isinstance(shipped := getattr(self, kind.table, None), kind):
            return shipped
        try:
            return convert(self.plugins.get(kind.table, {}), kind)
        except Refuse as error:
            raise SettingsError(f"Settings: plugins.{kind.table}: {error}") from None

    def retry_policy(self, action: str) -> RetryPolicy:
        return self.retries.get(action) or RetryPolicy(self.max_retry, self.retry_interval)
