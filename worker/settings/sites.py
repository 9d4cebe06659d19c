"""Sites, platforms and matching."""

from worker.settings.base import Section


class SiteSettings(Section, frozen=True):
    """Sites, platforms and matching."""

    catalog: str = "static"
    """The site catalogue plugin."""
