"""CRIC and the global blacklist."""

from worker.settings.base import HttpsUrl, PluginSettings, Seconds


class CricSettings(PluginSettings, frozen=True):
    """CRIC and the global blacklist, for `sites.catalog = "cric"`."""

    table = "cric"

    url: HttpsUrl | None = None
    """The CRIC server, such as https://cms-cric.cern.ch."""
    blacklist_url: HttpsUrl | None = None
    """A JSON list of sites in which the value `not_usable` bans one. Without it none is banned."""
    refresh_s: Seconds = 3600
    """How long the site lists are used without asking again. During an outage they are used for longer."""
    blacklist_refresh_s: Seconds = 900
    """The same for the blacklist."""
    retry_s: Seconds = 60
    """After a failed request, the old list is used for this long before the next."""
    request_deadline_s: Seconds = 30
    """A reply that is not complete after this long is given up."""
