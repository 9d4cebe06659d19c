"""Data discovery and splitting."""

from typing import Annotated

import msgspec

from plugins.splitting.settings import AutomaticSettings
from worker.settings.base import HttpsUrl, NonNegative, PluginSettings, Positive, Seconds, Section
from worker.settings.choices import CatalogChoice


class RecallSettings(Section, frozen=True):
    """Recall from tape. Nothing is recalled until `tiers`, `any_tier_tb` or `blocks_tb` allows it."""

    tiers: tuple[Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9-]+\Z")], ...] = ()
    """Data tiers, such as AOD, that are recalled at any size up to `max_tb`."""
    any_tier_tb: NonNegative = 0
    """Input smaller than this is recalled whatever its tier."""
    blocks_tb: NonNegative = 0
    """So are chosen blocks of a dataset that together are smaller than this."""
    max_tb: NonNegative = 1000
    """Nothing larger is ever recalled."""
    per_user_tb: NonNegative = 100_000
    """A user's unfinished recalls must together stay below this."""
    max_days: Seconds = 15
    """A task that has waited this long fails."""
    keep_days: Seconds = 4
    """How long a rule lasts once its data has arrived."""
    interval_s: Seconds = 600
    """How often a waiting task asks about its rule."""
    account: str = "crab_tape_recall"
    """The Rucio account that makes, changes and deletes these rules for users."""
    destinations: str = r"(tier=1|tier=2)&rse_type=DISK\cms_type=test\cms_type=temp"
    """Rucio's expression for the storage nodes to recall to."""
    from_us_tape: str = "&(country=US)"
    """Appended to `destinations` if the input is at one tape only, and that has _US_ in its name."""
    from_other_tape: str = r"\country=US\country=BR\country=RU\country=UA"
    """Appended if it is at any other single tape."""
    spare_tapes: tuple[str, ...] = ("T1_RU_JINR_Tape",)
    """Tapes that do not count in this if the input is also at another."""
    avoided: tuple[str, ...] = ("T2_IN_TIFR", "T2_PL_Swierk")
    """Storage nodes never to recall to."""
    min_node_tb: NonNegative = 1000
    """Only a storage node whose `static` usage in Rucio is above this is recalled to; at 0, any."""

    @property
    def enabled(self) -> bool:
        return bool(self.tiers or self.any_tier_tb or self.blocks_tb)


class PinSettings(Section, frozen=True):
    """The Rucio rule that keeps a task's input on disk."""

    enabled: bool = True
    """Whether such rules are made."""
    account: str = "crab_input"
    """The Rucio account that owns them."""
    nodes: str = "rse_type=DISK"
    """Rucio's expression for where one copy is kept, for `limits.lifetime_days`."""
    miniaod_nodes: str = "keep_miniaod=True"
    """The same for a whole dataset with MINIAOD in its name."""
    miniaod_copies: Positive = 2
    """How many copies of that are kept."""
    miniaod_days: Seconds = 180
    """And for how long."""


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
    """Rucio's login server, if that is another."""
    rucio_account: str = "crab_server"
    """The Rucio account of the service's certificate."""
    rucio_scope: str = "cms"
    """The Rucio scope of datasets and blocks."""
    rucio_weight: str = "dm_weight"
    """The attribute of storage nodes by which Rucio chooses among them for a recall or pin; "" for none."""
    ignored_storage: tuple[str, ...] = ("T3_CH_CERN_OpenData", "T3_CH_CERNBOX")
    """Storage nodes that jobs cannot read from."""
    concurrent_requests: Positive = 8
    """Requests to DBS and Rucio that one task has under way at once."""
    request_deadline_s: Seconds = 300
    """A reply that is not complete after this long is given up."""
    max_block_lumis: Positive = 100_000
    """A task that needs the lumis of a larger block is refused."""
    recall: RecallSettings = RecallSettings()
    pin: PinSettings = PinSettings()
    automatic: AutomaticSettings = AutomaticSettings()
