from worker.api import PluginSettings, Positive


class Rules(PluginSettings, frozen=True):
    """The campus's rules."""

    table = "campus"

    max_core_hours: Positive = 1000
    """A task that asks for more is refused."""
    homes: dict[str, str] = {}
    """Login to schedd."""
    ledger: str | None = None
    """A folder with a file for each task that has ended."""
