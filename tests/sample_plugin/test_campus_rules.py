import pytest

from campus_rules.budget import BudgetCheck
from campus_rules.ledger import Ledger
from campus_rules.shaper import CampusJobs
from campus_rules.tickets import Tickets
from worker.api import EventKind, Refuse, Resources
from worker.testing import Trial


def test_the_budget():
    settings = {"plugins": {"campus": {"max_core_hours": 50}}}
    assert Trial(jobs=2, settings=settings).run(BudgetCheck).summary == "42 of 50 core hours."
    with pytest.raises(Refuse, match="62 core hours"):
        Trial(jobs=3, settings=settings).run(BudgetCheck)


def test_the_shape_of_jobs():
    ad = Trial(CampusJobs, resources=Resources(memory_mb=100)).job_ad()
    assert (ad["CostCentre"], ad["RequestMemory"]) == ("physics/tester", 300)
    assert "T3_XX_Local" in ad["DESIRED_SITES"] and "T2_XX_Gpu" not in ad["DESIRED_SITES"]


def test_the_ledger(tmp_path):
    trial = Trial(settings={"plugins": {"campus": {"ledger": str(tmp_path)}}})
    trial.plugin(Ledger).hear(trial.event(EventKind.TASK_ENDED, status="FAILED"))
    assert (tmp_path / trial.request.name).read_text() == "tester FAILED\n"


def test_the_tickets():
    [task] = Trial().receive(Tickets, {"number": 7, "opened": 0, "user": "tester", "command": "echo hello"})
    assert task.name.endswith("ticket7") and task.jobs[0].command.arguments == "hello"
