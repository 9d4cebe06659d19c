"""CRIC and the global blacklist."""

from worker.api import HttpsUrl, PluginSettings, Seconds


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
