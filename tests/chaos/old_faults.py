"""Faults that the product once had, to be put back from outside. The audit must find each."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

from tests.chaos.orders import Order
from worker.model.job_report import JobReport
from worker.store import ledger


@dataclass(frozen=True)
class OldFault:
    patches: dict
    group: list
    """The tasks that show it."""
    found_as: str
    strikes: tuple = ()


def _without_commit(record, number, _token, cluster, _description):
    return record.with_round(number, cluster=cluster)


def _report_or_silence(artifacts, attempt, unpatched=ledger.accepted_report):
    report = unpatched(artifacts, attempt)
    return report if isinstance(report, JobReport) else JobReport()


_LOSS_IS_SUCCESS = {
    "actions.following.collect._Arrival.checked": lambda arrival: arrival.attempt,
    "worker.store.ledger.accepted_report": _report_or_silence,
}
OLD_FAULTS = {
    "no-commit-step": OldFault(
        {"actions.submitter._commit": _without_commit},
        [Order(aimed="crash-after-spool")],
        "rounds_with_two_dags",
    ),
    "skipped-file-counts-as-read": OldFault(
        {"worker.model.work.Input.read": lambda self, spec, _report, _events: self.given(spec)},
        [Order(skips="once")],
        "called_whole_but_is_not",
    ),
    "lost-report-counts-as-success": OldFault(
        _LOSS_IS_SUCCESS, [Order(skips="once")], "called_whole_but_is_not", ("lose_report",)
    ),
    "lost-result-counts-as-success": OldFault(
        _LOSS_IS_SUCCESS, [Order("lumis")], "called_whole_but_is_not", ("lose_result",)
    ),
    "recover-redoes-finished-jobs": OldFault(
        {"worker.client.recovery.request_for_missing": lambda whole: whole.tasks[0].request},
        [Order(jobs=2, fails=True, mends_by="recover")],
        "input_twice",
    ),
    "shared-output-folder": OldFault(
        {"worker.store.folders.folder_of": lambda _request: None}, [Order(stored=True)] * 2, "foreign_data"
    ),
}


@contextmanager
def put_back(name):
    with ExitStack() as patches:
        for target, replacement in OLD_FAULTS[name].patches.items():
            patches.enter_context(mock.patch(target, replacement))
        yield


def run_with(name, folder, pool):
    """Return the report of a small run in which the client and the workers have this fault."""
    # The workers import this module, and need neither.
    from tests.chaos.run import Chaos
    from tests.support.service import ROOT

    fault = OLD_FAULTS[name]
    with put_back(name):
        chaos = Chaos(folder, pool, seed=1, OLD_FAULT=name, PYTHONPATH=f"{ROOT}:{ROOT}/tests/chaos/startup")
        return chaos.run([fault.group], fault.strikes)
