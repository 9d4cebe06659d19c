"""What users may say to HTCondor at this site."""

from worker.settings.base import Section


class ExtraJdlSettings(Section, frozen=True):
    """What this site adds to the allow-lists for `[Ads]` and `extraJDL`."""

    commands: tuple[str, ...] = ()
    """Submit commands."""
    attributes: tuple[str, ...] = ()
    """Job attributes that have a meaning to HTCondor or CRAB."""
    functions: tuple[str, ...] = ()
    """ClassAd functions."""
