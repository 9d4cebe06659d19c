"""Which failures are one cause."""

import pytest

from tests.support.made_up import job
from worker.engine.outcome import failure_of
from worker.model.causes import by_cause
from worker.model.history import JobHistory
from worker.model.record import Round

ROUND = Round(number=0, plan="0" * 64, size=1)
SCRIPT = "job.sh ended with code 1.\nIts last lines:\n"
CMSRUN = "cmsRun failed: Fatal Exception\nAn exception occurred\nException Message:\n{}\nMore: none"


def causes(*messages, codes=(1, 1)):
    nodes = (job("failed", code, message) for code, message in zip(codes, messages, strict=True))
    return by_cause(JobHistory(str(n), [(ROUND, node)]) for n, node in enumerate(nodes))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Cannot open '/store/a/x.root'", "Cannot open 'root://eos.test//store/bb/y.root'"),
        ("dy.root is a zombie", "ttbar.root is a zombie"),
        ("job 7 read -1.5e-3 at 0x7ffe12ab", "job 1-12 read 12345 at 0x55d0"),
        ("no GUID 0A1B2C3D-11EF-AB12", "no GUID F00DBEEF-9C9C-0001"),
        ("Opening muons\nKeyError: 'pt'", "Opening jets\nReading\nKeyError: 'pt'"),
        ("Error in event 1\nError in event 2", "Error in event 30"),
    ],
)
def test_errors_that_differ_in_numbers_paths_or_progress_are_one_cause(one, other):
    assert len(causes(SCRIPT + one, SCRIPT + other)) == 1


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (SCRIPT + "KeyError: 'Muon_pt'", SCRIPT + "KeyError: 'Jet_pt'"),
        (SCRIPT + "no such era", SCRIPT + "the weights are negative"),
        (
            SCRIPT + "KeyError: 'x'\nCleaning up\nJob failed",
            SCRIPT + "OSError: full\nCleaning up\nJob failed",
        ),
        (CMSRUN.format("Found zero products"), CMSRUN.format("The tag is too old")),
        ("The job did not write its output a.", "The sandbox is empty."),
    ],
)
def test_other_errors_under_one_exit_code_are_causes_of_their_own(one, other):
    assert len(causes(one, other)) == 2


def test_the_exit_code_tells_causes_apart_and_the_commonest_comes_first_with_its_error():
    first, second = causes(*[SCRIPT + "KeyError: 'x'\nBye"] * 3, codes=(1, 2, 2))
    assert (len(first.jobs), len(second.jobs)) == (2, 1)
    assert first.text == "exit code 2: job.sh ended with code 1. KeyError: 'x'"


def test_a_tasks_reason_names_each_error_of_one_exit_code(desk):
    errors = ("KeyError: 'Muon_pt'", "KeyError: 'Jet_eta'", "KeyError: 'Muon_pt'")
    endings = [{"exit_code": 5, "message": f"It ended.\nIts last lines:\n{error}"} for error in errors]
    name = desk.play(desk.submit("a", jobs=3), *endings)
    view = desk.client.status(name)
    assert failure_of(view.record, view.jobs, None)[0] == (
        f"3 of 3 job(s) failed; 2 with: exit code 5: It ended. {errors[0]}; "
        f"1 with: exit code 5: It ended. {errors[1]}"
    )
