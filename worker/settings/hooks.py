"""Job shapers, listeners and deliveries."""

from worker.settings.base import Seconds, Section


class HookSettings(Section, frozen=True):
    """Job shapers, listeners and deliveries. All that are installed are used."""

    disabled: tuple[str, ...] = ()
    """The shapers, listeners and deliveries to switch off, by name."""
    interval_s: Seconds = 1
    """How often listeners are given new events."""
    retry_s: Seconds = 30
    """The pause before an event is sent again to a listener that failed on it."""
    keep_days: Seconds = 7
    """An event on which a listener keeps failing is dropped after this long, and written to the log."""
