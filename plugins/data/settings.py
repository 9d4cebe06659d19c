"""Data discovery and splitting."""

from typing import Annotated

import msgspec

from plugins.splitting.settings import AutomaticSettings
from worker.api import CatalogChoice, HttpsUrl, NonNegative, PluginSettings, Positive, Seconds, Section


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
