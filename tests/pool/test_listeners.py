"""Listeners on a real service: none holds up a task, and a crash loses no event."""

from tests.support.plugins import lay_out
from tests.support.waiting import eventually
from tests.support.webhook import webhook_server

BROKEN = """
import sys, time
from worker.api import Listener

class Hangs(Listener):
    def hear(self, event):
        time.sleep(3600)

class Exits(Listener):
    def hear(self, event):
        sys.exit(1) if event.kind == "task_accepted" else {}[event.kind]
"""
SCRIPT = 'case $1 in 1) exit 42;; 2) [ "$CRAB_Retry" != 0 ];; 3) [ "$CRAB_Retry" != 0 ] || exit 84;; esac'


def test_every_event_arrives_across_a_crash_and_beside_broken_listeners(deploy, tmp_path):
    installed = lay_out(tmp_path / "site", BROKEN, listeners={"hangs": "Hangs", "exits": "Exits"})
    with webhook_server() as server:
        settings = {"webhook": {"url": server.url, "timeout_s": 600}, "hooks": {"retry_s": 1}}
        service = deploy(settings | {"engine": {"lease_s": 5}}, installed)
        server.open.clear()
        # Job 2 passes at DAGMan's retry, and job 3 in a further round.
        name = service.submit(service.task(SCRIPT, jobs=3))
        assert service.wait(name)["status"] == "FAILED"
        assert [event["kind"] for event in server.events()] == ["task_accepted"]

        service.kill_worker(service.workers[0])
        server.posts.clear()
        server.open.set()
        service.start_worker()
        eventually(lambda: len({event["id"] for event in server.events()}) >= 5, server.events)
    events = {event["id"].removeprefix(name): event for event in server.events()}
    [ended] = [event for event in events.values() if event["kind"] == "task_ended"]
    rounds = {"/round_started/0", "/round_started/1"}
    assert events.keys() == {"/task_accepted", *rounds, "/job_failed/0/1", ended["id"].removeprefix(name)}
    assert (events["/job_failed/0/1"]["exit_code"], events["/round_started/1"]["reason"]) == (
        42,
        "another site",
    )
    assert (ended["status"], ended["counts"]) == ("FAILED", {"failed": 1, "finished": 2})
    assert "A listener failed" in service.worker_log() and "secret-path" not in service.worker_log()
