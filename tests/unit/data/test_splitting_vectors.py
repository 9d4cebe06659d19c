import json
from pathlib import Path

import pytest

from tests.vectors import splitting

CASES = [json.loads(line) for line in Path(splitting.__file__).with_suffix(".jsonl").read_text().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_jobs_are_those_of_wmcore(case):
    found = splitting.result(case)
    assert splitting.agrees(case, found), found


def test_a_wrong_split_does_not_agree():
    case = next(case for case in CASES if case["name"] == "lumi-split-lumis-across-groups")
    jobs = splitting.result(case)
    assert "no lumi is left out" in splitting.broken_rules(case, jobs[1:])
    assert "no lumi is in two jobs" in splitting.broken_rules(case, [*jobs, jobs[0]])
    assert not splitting.agrees(case, [{**jobs[0], "files": []}, *jobs[1:]])
