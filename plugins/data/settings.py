"""Data discovery and splitting."""

from plugins.splitting.settings import AutomaticSettings
from worker.settings.base import HttpsUrl, PluginSettings, Positive, Seconds
from worker.settings.choices import CatalogChoice


class DataSettings(CatalogChoice, PluginSettings, frozen=True):
    """Data discovery and splitting."""

    table = "data"

    dbs_instances: dict[str, HttpsUrl] = {}
    """The only DBS readers that are ever called, by name: global = "https://.../dbs/prod/global/DBSReader".
    A task's `inputDBS` picks one; by default `global`."""
    rucio_url: HttpsUrl | None = None
    """The Rucio server."""
    rucio_auth_url: HttpsUrl | None = None
    """Rucio's login server, if that is another."""
    rucio_account: str = "crab_server"
    """The Rucio account of the service's certificate."""
    rucio_scope: str = "cms"
    """The Rucio scope of datasets and blocks."""
    ignored_storage: tuple[str, ...] = ("T3_CH_CERN_OpenData", "T3_CH_CERNBOX")
    """Storage nodes that jobs cannot read from."""
    concurrent_requests: Positive = 8
    """Requests to DBS and Rucio that one task has under way at once."""
    request_deadline_s: Seconds = 300
    """A reply that is not complete after this long is given up."""
    max_block_lumis: Positive = 100_000
    """A task that needs the lumis of a larger block is refused."""
    automatic: AutomaticSettings = AutomaticSettings()
