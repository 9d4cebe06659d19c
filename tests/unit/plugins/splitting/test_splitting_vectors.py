import json
from pathlib import Path

import pytest

from tests.vectors import splitting

CASES = [json.loads(line) for line in Path(splitting.__file__).with_suffix(".jsonl").read_text().splitlines()]
[HALF_EVENTS] = [case for case in CASES if case["name"] == "aware-rounds-half-to-even"]


@pytest.mark.parametrize(
    "case", [case for case in CASES if case is not HALF_EVENTS], ids=lambda case: case["name"]
)
def test_the_jobs_are_those_of_wmcore(case):
    found = splitting.result(case)
    assert splitting.agrees(case, found), found


def test_lumis_of_half_an_event_fill_a_job_that_wmcore_never_ends():
    *full, last = HALF_EVENTS["expected"]
    assert last["lumis"] == {"1": [[12, 22]]}
    # Lumi 12 weighs 4 of the job's 8 events, which leaves room for eight halves.
    assert splitting.result(HALF_EVENTS) == [
        *full,
        {**last, "lumis": {"1": [[12, 20]]}},
        {**last, "lumis": {"1": [[21, 22]]}, "files": last["files"][1:]},
    ]


def test_a_wrong_split_does_not_agree():
    case = next(case for case in CASES if case["name"] == "lumi-split-lumis-across-groups")
    jobs = splitting.result(case)
    assert "no lumi is left out" in splitting.broken_rules(case, jobs[1:])
    assert "no lumi is in two jobs" in splitting.broken_rules(case, [*jobs, jobs[0]])
    assert not splitting.agrees(case, [{**jobs[0], "files": []}, *jobs[1:]])
