"""Histograms of the run time and the memory that jobs have used, beside what they asked for."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from worker.model.history import JobHistory
from worker.model.jobs import JobState
from worker.model.run_time import time_limit
from worker.monitoring.pages.wording import duration, several

_STATES = (JobState.FINISHED, JobState.FAILED)
_TIME_UNITS, _MB = {"h": 3600, "min": 60, "s": 1}, {"MB": 1}
BINS = 40
MAX_MARKS = 3
FAR = 4
"""A request above this many times the most that was used is left off the axis, so that the bars show."""


@dataclass(frozen=True)
class Bar:
    """In percent of the plot, from its upper left corner."""

    state: str
    x: float
    y: float
    height: float
    text: str


@dataclass(frozen=True)
class Spread:
    heading: str
    bars: list[Bar]
    most_jobs: int
    axis: tuple[str, str]
    """Its middle, and its end."""
    marks: list[float]
    """Where on the axis the commonest requests are."""
    asked: str
    used: str


def spreads(jobs: Sequence[JobHistory], seconds_per_minute: float) -> list[Spread]:
    """As in `status`, a job counts by its last attempt, and probe jobs are left out."""
    times, memory = [], []
    for job in jobs:
        if job.round.stage != "probe" and job.state in _STATES and job.node.attempts:
            attempt, asked = job.node.attempts[-1], job.node.asked
            if attempt.wall_s is not None:
                limit_s = (time_limit(asked.runtime_min) or 0) * seconds_per_minute
                times.append((job.state, max(attempt.run_time_s, 0), limit_s))
            if attempt.memory_mb is not None:
                memory.append((job.state, max(attempt.memory_mb, 0), float(asked.memory_mb)))
    both = (("Run time", times, duration, _TIME_UNITS), ("Memory", memory, lambda mb: f"{mb:,.0f} MB", _MB))
    return [_spread(heading, points, in_words, units) for heading, points, in_words, units in both if points]


def _axis(least_end: float, units: Mapping[str, int]) -> tuple[int, tuple[str, str]]:
    """Return an axis's end and its labels. Its middle is a whole number, so that the labels are exact."""
    unit, size = next((unit, size) for unit, size in units.items() if size == 1 or least_end >= 4 * size)
    half = math.ceil(least_end / 2 / size)
    return 2 * half * size, (f"{half:,} {unit}", f"{2 * half:,} {unit}")


def _spread(
    heading: str,
    points: Sequence[tuple[JobState, float, float]],
    in_words: Callable[[float], str],
    units: Mapping[str, int],
) -> Spread:
    """A point is a job's state, what it has used, and what it asked for; that is 0 if it had no limit."""
    requests = [asked for asked, _ in Counter(asked for *_, asked in points if asked).most_common()]
    named, most = sorted(requests[:MAX_MARKS]), max(used for _, used, _ in points)
    near = [asked for asked in named if asked <= FAR * most]
    end, axis = _axis(max(most, *near, 1) * 1.1, units)
    counts = Counter((int(used / end * BINS), state) for state, used, _ in points)
    totals = Counter(place for place, _ in counts.elements())
    most_jobs, bars = max(totals.values()), []
    for (place, state), count in sorted(counts.items()):  # "failed" sorts first, and so is drawn on top
        y, height = 100 - totals[place] / most_jobs * 100, count / most_jobs * 100
        totals[place] -= count
        span = f"{in_words(place / BINS * end)} to {in_words((place + 1) / BINS * end)}"
        bars.append(Bar(state, place / BINS * 100, y, height, f"{span}: {count:,} {state}"))
    asked = [in_words(one) + " (beyond the plot)" * (one not in near) for one in named]
    used = [
        f"{several(len(own), f'{state} job')}: {in_words(median(own))} as a rule, "
        f"{in_words(max(own))} at most."
        for state in _STATES
        if (own := [value for its_state, value, _ in points if its_state is state])
    ]
    return Spread(
        heading=heading,
        bars=bars,
        most_jobs=most_jobs,
        axis=axis,
        marks=[one / end * 100 for one in near],
        asked=", ".join(asked) + " and others" * (len(requests) > MAX_MARKS) or "no limit",
        used=" ".join(used),
    )
