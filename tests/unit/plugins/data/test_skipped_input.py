"""Selected input that no job can read refuses the task, or with partialDataset stays in the dataset."""

import pytest

from tests.support.datasets import entry
from worker.errors import Refuse

GOOD = [entry("a", [1, 2], parents=["p"]), entry("b", [3, 4], parents=["q"])]
SPLITTINGS = ["FileBased", "LumiBased", "EventAwareLumiBased", "Automatic"]
BY_LUMI = {"splitting": "LumiBased", "units_per_job": 200}
REASONS = {
    "no site has a complete copy": (entry("x", {2: [1]}, 7, sites=[]), {}),
    "T2_B: it is in the blacklist": (
        entry("x", {2: [1]}, 7, sites=["T2_B"]),
        {"sites": {"blacklist": ("T2_B",)}},
    ),
    "without parents": (entry("x", {2: [1]}, 7), {"use_parent": True}),
}


def read(task):
    return {name for job in task.jobs for name in job.files}


def skipped(task):
    return [(file.lfn, file.lumis, file.events) for file in task.dataset.files if file.sites == ()]


@pytest.mark.parametrize("splitting", SPLITTINGS)
@pytest.mark.parametrize("why", REASONS)
def test_skipping_needs_partial_dataset_and_keeps_the_file(task, why, splitting):
    file, fields = REASONS[why]
    fields = {**fields, "splitting": splitting, "units_per_job": 200}
    with pytest.raises(Refuse, match=rf"{why}.*: x\..*Data.partialDataset = true"):
        task([*GOOD, file], **fields)
    split = task([*GOOD, file], **fields, partial_dataset=True)
    assert (read(split), skipped(split)) == ({"a", "b"}, [("x", {2: [(1, 1)]}, 7)])
    assert why in split.warnings


@pytest.mark.parametrize("why", REASONS)
@pytest.mark.parametrize(
    "selection", [{"lumi_mask": {1: [(1, 9)], 2: [(2, 2)]}}, {"run_ranges": ((1, 1),)}, {"user_files": "ab"}]
)
def test_what_is_not_selected_is_no_reason_to_refuse(task, why, selection):
    file, fields = REASONS[why]
    split = task([*GOOD, file], **BY_LUMI, **fields, **selection)
    assert (read(split), split.warnings) == ({"a", "b"}, "")


@pytest.mark.parametrize(("splitting", "there"), list(zip(SPLITTINGS, (2, 4, 200, 200), strict=True)))
def test_a_count_that_the_rest_can_fill_lacks_nothing(task, splitting, there):
    files, fields = [*GOOD, entry("0", [9], sites=[])], {"splitting": splitting, "units_per_job": 200}
    split = task(files, **fields, total_units=there)
    assert (read(split), skipped(split)) == ({"a", "b"}, [])
    for total_units in (there + 1, 0.5):
        with pytest.raises(Refuse, match="partialDataset"):
            task(files, **fields, total_units=total_units)
    with pytest.raises(Refuse, match="partialDataset"):
        task(files, **fields, total_units=there, lumi_mask={1: [(3, 9)]})


def test_a_count_is_no_excuse_for_half_a_lumi(task):
    with pytest.raises(Refuse, match="partialDataset"):
        task([*GOOD, entry("x", [1], sites=[])], **BY_LUMI, total_units=1)


@pytest.mark.parametrize("file", [entry("x", {}, 7), {"lfn": "x"}])
@pytest.mark.parametrize(
    "fields",
    [{"splitting": name} for name in SPLITTINGS[1:]] + [{"splitting": "FileBased", "run_ranges": [(1, 1)]}],
)
def test_a_file_without_lumis_cannot_be_selected_by_lumi(task, fields, file):
    with pytest.raises(Refuse, match=r"1 file\(s\) without lumis.*: x\..*partialDataset"):
        task([*GOOD, file], **fields, units_per_job=200)
    split = task([*GOOD, file], **fields, units_per_job=200, partial_dataset=True)
    assert (read(split), skipped(split)) == ({"a", "b"}, [("x", {}, file.get("events", 0))])
    assert read(task([*GOOD, file], splitting="FileBased", units_per_job=1)) == {"a", "b", "x"}


def test_an_empty_file_is_no_loss(task):
    split = task([*GOOD, entry("x", {}, 0)], **BY_LUMI)
    assert (read(split), skipped(split)) == ({"a", "b"}, [])


def test_a_selection_of_nothing_but_skipped_input_says_so(task):
    with pytest.raises(Refuse, match=r"no jobs.*can run nowhere"):
        task([*GOOD, entry("x", {2: [1]}, sites=[])], **BY_LUMI, run_ranges=((2, 2),), partial_dataset=True)


def test_files_and_a_mask_narrow_a_catalogue_together(task):
    files = [*GOOD, entry("x", [4]), entry("y", {}, 5)]
    split = task(files, **BY_LUMI, use_parent=True, user_files=("b",), lumi_mask={1: [(2, 2), (4, 4)]})
    assert [(job.files, job.parents, job.lumis) for job in split.jobs] == [(("b",), ("q",), {1: [(4, 4)]})]
