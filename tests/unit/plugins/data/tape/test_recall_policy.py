"""What is recalled from tape, and to where, judged by a real Rucio's rules."""

import pytest

from plugins.data.dbs import DbsCatalog
from tests.support.rucio.desk import AOD, TB, days_left
from tests.support.rucio.grid import DISK, SECOND_DISK, SMALL_DISK, SPARE_TAPE, TAPE, US_DISK, US_TAPE

RAW = "/Muon/Run2024A-v1/RAW"


def test_the_rule_is_crabs(desk):
    desk.add(TAPE, SMALL_DISK)
    assert desk.submit().status == "TAPERECALL"
    [rule] = desk.recalls()
    expected = {
        "scope": desk.rucio.scope,
        "name": AOD,
        "account": desk.rucio.user,
        "rse_expression": f"{DISK}|{SECOND_DISK}",
        "copies": 1,
        "grouping": "ALL",
        "weight": "dm_weight",
        "state": "INJECT",
        "ignore_account_limit": True,  # by its approval: the user has no quota
        "comments": f"Recall 2 TB for user: {desk.rucio.user} dataset: {AOD}",
    }
    assert {key: rule[key] for key in expected} == expected
    assert days_left(rule) == 22


def test_the_destination_is_on_the_tapes_side_and_open_to_the_task(desk):
    desk.add((US_TAPE, SPARE_TAPE), US_TAPE, TAPE)

    def destination(blocks, **more):
        task = desk.submit(blocks=blocks, **more)
        rules = [rule for rule in desk.recalls() if task.name.replace(":", ".") in rule["name"]]
        return rules[0]["rse_expression"] if rules else task.failure

    assert destination(("1",)) == US_DISK
    assert destination(("2", "3")) == f"{DISK}|{SECOND_DISK}|T2_RU_Fragile|{US_DISK}"
    assert destination(("3",), sites={"blacklist": ("T2_IT_*",)}) == DISK
    assert f"only to {US_DISK}, where no job" in destination(("2",), sites={"whitelist": (DISK,)})
    assert destination(("2",), sites={"whitelist": (DISK,)}, ignore_locality=True) == US_DISK
    desk.configure({"tiers": ["AOD"], "destinations": "tier=7"})
    assert "no disk to recall to" in destination(("3",))


def test_only_the_blocks_that_the_task_needs_are_recalled(desk):
    desk.add(TAPE, TAPE, DISK, ())
    assert "can run nowhere" in desk.submit().failure and desk.rucio.rules() == []
    for choice, blocks in (({"blocks": ("1", "3")}, "13"), ({"user_files": ("/2a",)}, "2")):
        name = desk.submit(**choice).name.replace(":", ".")
        [rule] = desk.rucio.rules(scope="user.crab_tape_recall", name=f"/TapeRecall/{name}/USER")
        assert desk.content(rule) == list(blocks)


def test_the_limits_on_size_and_tier(desk):
    desk.add(TAPE, TAPE, DISK, dataset=RAW, size=2 * TB)
    for recall, blocks, words in (
        ({}, (), "Have them recalled with a Rucio rule, or set Data.partialDataset"),
        ({"tiers": ["AOD"]}, (), "has 6 TB, and this service recalls only AOD. So have it recalled"),
        ({"any_tier_tb": 6}, (), "recalls RAW only below 6 TB. Choose fewer blocks"),
        ({"blocks_tb": 7}, (), "chosen blocks of RAW below 7 TB, and a whole dataset never"),
        ({"blocks_tb": 4}, ("1", "2"), "has 4 TB, and this service recalls RAW only below 4 TB"),
        ({"tiers": ["RAW"], "max_tb": 5}, (), "never recalls more than 5 TB"),
    ):
        desk.configure(recall)
        task = desk.submit(RAW, blocks=blocks)
        assert task.status == "SUBMITREFUSED" and words in task.failure
    assert desk.rucio.rules() == []
    for recall, blocks in (({"any_tier_tb": 6.1}, ()), ({"blocks_tb": 4}, ("1",)), ({"tiers": ["RAW"]}, ())):
        desk.configure(recall)
        assert desk.submit(RAW, blocks=blocks).status == "TAPERECALL"


def test_a_users_quota_counts_each_unfinished_recall_once(desk):
    desk.add(TAPE, TAPE, size=2 * TB)
    desk.add(TAPE, dataset="/Other/Run2024A-v1/AOD", size=3 * TB)
    desk.configure({"tiers": ["AOD"], "per_user_tb": 7})
    assert [desk.submit().status for _ in range(2)] == ["TAPERECALL"] * 2
    refused = desk.submit("/Other/Run2024A-v1/AOD")
    assert refused.status == "SUBMITREFUSED"
    assert (
        "takes 3 TB, your unfinished recalls take 4 TB, and together they must stay below 7"
        in refused.failure
    )
    desk.tell_listeners()
    desk.rucio.turn()
    assert [rule["state"] for rule in desk.recalls()] == ["OK"]
    assert desk.submit("/Other/Run2024A-v1/AOD").status == "TAPERECALL"


def test_no_rule_for_a_task_that_could_not_use_it(desk):
    desk.add(TAPE)
    for fields, words in (
        ({"user": "nobody"}, "Rucio has no account nobody"),
        ({"use_parent": True}, "2 file(s) without parents"),
        ({"partial_dataset": True}, "complete only on tape"),
        ({"dataset": f"{desk.rucio.scope}:{AOD}"}, "complete only on tape"),
    ):
        task = desk.submit(**fields)
        assert task.status == "SUBMITREFUSED" and words in task.failure
    desk.tell_listeners()
    assert desk.rucio.rules() == []


@pytest.mark.parametrize("place", [TAPE, DISK])
def test_a_plan_shows_the_jobs_and_makes_no_rule(desk, task, place):
    desk.add(place, DISK)
    planned = task(settings=desk.settings, dataset=AOD, splitting="FileBased", units_per_job=2)
    assert len(planned.jobs) == 2
    assert ("would first wait for a recall of 2 TB" in planned.warnings) == (place == TAPE)
    assert desk.rucio.rules() == []


def test_doctor_tries_each_accounts_login(desk):
    desk.configure(pin={"account": desk.rucio.user})
    verdicts = {finding.check: finding.verdict for finding in DbsCatalog(desk.services).findings()}
    checks = ("rucio", "rucio login", "rucio recall", "rucio pin")
    assert [verdicts[check] for check in checks] == ["ok", "ok", "ok", "failed"]
