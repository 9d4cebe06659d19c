"""The rules that keep input on disk, in a real Rucio."""

from tests.support.cms_services import Block, File
from tests.support.rucio.desk import AOD, days_left
from tests.support.rucio.grid import DISK, TAPE

MINI, USER = "/Muon/Run2024A-v1/MINIAODSIM", "/Muon/alice-skim/USER"


def described(rule):
    keys = ("name", "account", "rse_expression", "copies", "grouping", "weight")
    return (*(rule[key] for key in keys), days_left(rule))


def test_a_whole_dataset_has_one_rule_that_each_task_renews(desk):
    desk.add(DISK)
    desk.add(DISK, dataset=MINI)
    assert [desk.submit(dataset).warnings for dataset in (AOD, MINI)] == [(), ()]
    expected = [
        (AOD, "crab_input", "rse_type=DISK", 1, "DATASET", "dm_weight", 30),
        (MINI, "crab_input", "keep_miniaod=True", 2, "ALL", "dm_weight", 180),
    ]
    assert sorted(map(described, desk.pins())) == expected
    for rule in desk.pins():
        desk.change(rule, lifetime=1000)
    for dataset in (AOD, MINI):
        desk.submit(dataset)
    assert sorted(map(described, desk.pins())) == expected
    desk.rucio.turn(["injector"])
    assert [rule["locks_ok_cnt"] for rule in desk.pins()] == [2, 2]


def test_a_part_is_pinned_by_itself_so_that_no_pin_reads_a_tape(desk):
    desk.add(DISK, DISK, TAPE, dataset=MINI)
    for choice, blocks in (
        ({"blocks": ("2",)}, "2"),
        ({"user_files": ("/1a",)}, "1"),
        ({"partial_dataset": True}, "12"),
    ):
        name = desk.submit(MINI, **choice).name.replace(":", ".")
        [rule] = desk.rucio.rules(scope="user.crab_input", name=f"/TapeRecall/{name}/USER")
        assert (desk.content(rule), rule["copies"], days_left(rule)) == (list(blocks), 1, 30)
    assert len(desk.rucio.rules()) == 3


def test_what_is_not_pinned_runs_all_the_same(desk):
    desk.add(DISK)
    desk.cms.blocks.append(Block(f"{USER}#1", [File("/u", {})], origin=DISK, instance="phys03"))
    tasks = [desk.submit(USER, dbs_url="phys03"), desk.submit(f"{desk.rucio.scope}:{AOD}")]
    for pin in ({"enabled": False}, {"account": "nobody"}):
        desk.configure(pin=pin)
        tasks.append(desk.submit())
    assert [(task.step.actions[0], len(task.warnings)) for task in tasks] == [
        ("Splitter", n) for n in (0, 0, 0, 1)
    ]
    assert "The input is not pinned" in tasks[-1].warnings[0]
    assert desk.rucio.rules() == []
