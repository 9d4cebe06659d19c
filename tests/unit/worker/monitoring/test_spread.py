"""The histograms of a task's page."""

import pytest

from worker.api import JobState
from worker.monitoring.pages.spread import spreads


@pytest.mark.parametrize(
    ("seconds", "axis"),
    [(0.4, ("1 s", "2 s")), (2.5, ("2 s", "4 s")), (125, ("69 s", "138 s")), (900, ("9 min", "18 min"))],
)
def test_the_middle_of_an_axis_is_half_its_end(desk, seconds, axis):
    name = desk.play(desk.submit("a", jobs=1), {"wall_s": seconds})
    [job] = desk.client.status(name).jobs.values()
    assert job.state is JobState.FINISHED and spreads([job], 60)[0].axis == axis
