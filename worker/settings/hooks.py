"""Job shapers and listeners."""

from worker.settings.base import Seconds, Section


class HookSettings(Section, frozen=True):
    """Job shapers and listeners. All that are installed are used."""

    disabled: tuple[str, ...] = ()
    """Those that are not, by name."""
    interval_s: Seconds = 1
    """How often listeners are given new events."""
    retry_s: Seconds = 30
    """The pause before a listener gets an event again that it did not deal with."""
    keep_days: Seconds = 7
    """An event on which a listener keeps failing is dropped after this long, and written to the log."""
