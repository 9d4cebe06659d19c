"""The typed settings. worker.settings.loading reads them."""

from pathlib import Path

from worker.settings.base import Count, NonNegative, Section
from worker.settings.core import (
    AccessSettings,
    CertificateSettings,
    ChainSettings,
    EngineSettings,
    ExtraJdlSettings,
    JobSettings,
    LimitSettings,
    RetryPolicy,
    ScheddSettings,
)
from worker.settings.crabserver import CrabserverSettings
from worker.settings.credentials import CredentialSettings
from worker.settings.cric import CricSettings
from worker.settings.data import DataSettings
from worker.settings.jdl import JdlSettings
from worker.settings.monitoring import MonitoringSettings
from worker.settings.sites import SiteSettings
from worker.settings.stageout import StageOutSettings
from worker.settings.task_files import TaskFileSettings


class Settings(Section, frozen=True):
    """The service as a whole."""

    home: str = "~/.local/state/taskworker"
    """The local state folder."""
    name: str = "taskworker"
    """The service's name, in the CRAB_TaskWorker ad and at crabserver. The same on all its workers."""
    contact: str = "the operators of this TaskWorker"
    """Whom users are told to write to when the service is at fault."""
    redis_url: str | None = None
    """redis://, rediss:// or unix://. Without it, `run` and `up` start a Redis."""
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
    chains: ChainSettings = ChainSettings()
    engine: EngineSettings = EngineSettings()
    schedds: ScheddSettings = ScheddSettings()
    limits: LimitSettings = LimitSettings()
    jobs: JobSettings = JobSettings()
    extra_jdl: ExtraJdlSettings = ExtraJdlSettings()
    access: AccessSettings = AccessSettings()
    tls: CertificateSettings = CertificateSettings()
    data: DataSettings = DataSettings()
    sites: SiteSettings = SiteSettings()
    cric: CricSettings = CricSettings()
    task_files: TaskFileSettings = TaskFileSettings()
    jdl: JdlSettings = JdlSettings()
    crabserver: CrabserverSettings = CrabserverSettings()
    credentials: CredentialSettings = CredentialSettings()
    stageout: StageOutSettings = StageOutSettings()
    monitoring: MonitoringSettings = MonitoringSettings()

    def __post_init__(self) -> None:
        RetryPolicy(self.max_retry, self.retry_interval)
        if self.log_level.lower() not in ("debug", "info", "warning", "error"):
            raise ValueError("log_level must be debug, info, warning or error")

    @property
    def home_path(self) -> Path:
        return Path(self.home).expanduser().absolute()

    def retry_policy(self, action: str) -> RetryPolicy:
        return self.retries.get(action) or RetryPolicy(self.max_retry, self.retry_interval)
