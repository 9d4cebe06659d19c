"""A kill of single jobs discards no output, unless it is told to."""

from worker.api import Status, replace
from worker.contracts.storage import Write
from worker.engine import steps


def test_jobs_whose_files_wait_are_given_up_only_with_transfers(desk):
    name = desk.play(desk.submit("a", jobs=2), 0, 0)
    jobs = desk.store.snapshot(name)[1][0]
    waiting = {job_id: replace(job, deliveries=("rucio",), deliver_at=1) for job_id, job in jobs.items()}
    desk.store.update(name, lambda record: Write(record, {0: waiting}))

    assert "keep their files" in desk("kill", name, "--jobids", "1-2", "--wait").out
    assert "needs --jobids" in desk("kill", name, "--transfers", status=2).err
    record = desk.store.get(name)
    assert (record.killed_jobs, record.rounds[0].transfers_given_up, record.kill) == ("", "", None)

    assert "transfers are given up" in desk("kill", name, "--jobids", "2", "--transfers").out
    assert desk.store.get(name).rounds[0].transfers_given_up == "2"


def test_a_resubmit_removes_the_warning_of_a_kill_and_keeps_the_others(desk):
    name = desk.play(desk.submit("a", jobs=2), 0, 3, warnings=("Skipped 1 file(s).",))
    desk("kill", name, "--killwarning", "Wrong era.")
    desk.store.update(name, lambda record: steps.end(record, Status.KILLED))
    desk("resubmit", name, "--jobids", "1", status=2)
    assert desk.store.get(name).warnings == ("Skipped 1 file(s).", "Wrong era.")

    desk("resubmit", name)
    assert desk("status", name, "--json").json["warnings"] == ["Skipped 1 file(s)."]
    assert "The reason given for the kill: Wrong era." in desk("status", name, "--long").out
