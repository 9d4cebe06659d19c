"""Data discovery and splitting."""

from typing import Annotated

import msgspec

from worker.settings.base import Count, Positive, Seconds, Section

Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]
HttpsUrl = Annotated[str, msgspec.Meta(pattern=r"^https://[^/\s]")]


class AutomaticSettings(Section, frozen=True):
    """Automatic splitting. Its minutes are `jobs.seconds_per_minute` long."""

    default_min: Positive = 480
    """The run time to aim for, if the task gives no unitsPerJob."""
    shortest_min: Positive = 180
    """A task that aims for less is refused."""
    probes: Positive = 5
    """Probe jobs per task."""
    probe_min: Positive = 15
    """When a probe is told to stop."""
    fill: Fraction = 0.75
    """A processing job gets work for this part of the run time."""
    tail_fraction: Fraction = 0.2
    """A tail job gets work for this part of the run time."""
    shortest_tail_min: Positive = 45
    """A tail job gets work for at least this long."""
    overhead_min: Count = 60
    """Added to the run time that each job asks for."""
    max_output_mb: Positive = 5000
    """Jobs are made smaller if their output would be larger."""
    early_tails_above: Count = 100
    """With more processing jobs than this, tails also start when 50% and 80% of them have ended."""


class DataSettings(Section, frozen=True):
    """Data discovery and splitting."""

    catalog: str = "dbs"
    """The data catalogue plugin that looks up `inputDataset`."""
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
