"""The job wrapper and where outputs go."""

from worker.settings.base import Positive, Section


class StageOutSettings(Section, frozen=True):
    """The job wrapper and where outputs go."""

    max_log_kb: Positive = 2048
    """Size of a job's log. Of a longer one, the first quarter and the end are kept."""
    max_returned_mb: Positive = 500
    """Outputs of one job that may come back through the schedd."""
