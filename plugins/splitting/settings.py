"""The settings of automatic splitting."""

from typing import Annotated

import msgspec

from worker.api import Count, Positive, Section

Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]


class AutomaticSettings(Section, frozen=True):
    """Automatic splitting. Its minutes are `jobs.seconds_per_minute` long."""

    default_min: Positive = 480
    """The run time to aim for, if the task gives no unitsPerJob."""
    shortest_min: Positive = 180
    """A task that aims for less is refused."""
    probes: Positive = 5
    """Probe jobs per task."""
    probe_min: Positive = 15
    """A probe job is told to stop after this long."""
    fill: Fraction = 0.75
    """A processing job gets work for this fraction of the run time."""
    tail_fraction: Fraction = 0.2
    """A tail job gets work for this fraction of the run time."""
    shortest_tail_min: Positive = 45
    """A tail job gets work for at least this long."""
    overhead_min: Count = 60
    """Added to the run time that each job asks for."""
    max_output_mb: Positive = 5000
    """Jobs are made smaller if their output would be larger."""
    early_tails_above: Count = 100
    """With more processing jobs than this, tails also start when 50% and 80% of them have ended."""
