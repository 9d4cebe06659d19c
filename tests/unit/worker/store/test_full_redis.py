"""A real Redis that is short of memory: new work waits or is refused, and nothing is lost."""

import signal
import sys

import pytest
from celery.exceptions import Reject

from tests.support.metrics import scrape
from tests.support.stored_tasks import MB, STEP, add, request, service
from worker.contracts.actions import Action, Done
from worker.contracts.registry import ACTIONS
from worker.contracts.storage import Write
from worker.engine import steps, tasks
from worker.engine.runner import run_step
from worker.errors import Refuse
from worker.model.base import replace
from worker.model.jobs import Attempt, JobState, Node, Resources
from worker.model.record import Record, Round
from worker.model.states import Command, Status
from worker.monitoring.redis_checks import check_redis
from worker.stack.children import Child
from worker.store import heartbeats, keys
from worker.store.space import JOB_BYTES

REF = "0" * 64
PUSHED = [f"260101_120000:alice_crab_{letter}" for letter in "abc"]


def verdicts(services):
    return {finding.check: finding.verdict for finding in check_redis(services)}


def row(name):
    return {"tm_taskname": name, "tm_username": "alice", "tm_task_command": "SUBMIT"}


def test_jobs_that_have_yet_to_run_count_against_the_memory(tmp_path, redis_url):
    services, _ = service(tmp_path, redis_url)
    services.redis.config_set("maxmemory", 100 * MB)
    counts = {"idle": 50_000, "unsubmitted": 45_000, "finished": 10**6}
    add(services, "1:large", status=Status.SUBMITTED, step=STEP, counts=counts)
    assert verdicts(services).items() >= {"redis": "ok", "room": "failed"}.items()
    with pytest.raises(Refuse, match="Redis is full"):
        services.commands.submit(request("1:new"))
    assert services.commands.kill("1:large").kill is Status.KILLED

    services.store.update("1:large", lambda record: replace(record, step=None, status=Status.KILLED))
    assert verdicts(services)["room"] == "ok"
    services.commands.submit(request("1:new"))


def test_a_finished_job_takes_no_more_than_is_kept_for_it(tmp_path, redis_url):
    services, _ = service(tmp_path, redis_url)
    now, place = 1798688500.6460621, {"site": "T2_US_Wisconsin", "condor_id": "123456789.0"}
    used = {"wall_s": 28000.039, "cpu_user_s": 27000.125, "cpu_system_s": 100.002, "memory_mb": 1816.0}
    work = {"events": 250_000, "output_bytes": 10**9, "lumis": {355100: [(1, 50), (60, 93)]}}
    attempt = Attempt(
        retry=0, exit_code=0, started=now, ended=now, result=REF, report=REF, **place, **used, **work
    )
    node = Node(asked=Resources(), state=JobState.FINISHED, since=now, attempts=(attempt,), **place)
    add(services, "1:a")
    services.store.update("1:a", lambda record: Write(record, {0: {str(n): node for n in range(1, 1001)}}))
    assert JOB_BYTES / 2 < services.redis.memory_usage(keys.jobs("1:a", 0), samples=0) / 1000 <= JOB_BYTES


def test_a_round_that_does_not_fit_waits_until_it_does(tmp_path, redis_url):
    class Plans(Action):
        def run(self, context):
            nodes = dict.fromkeys(map(str, range(1, 10_001)), Node(asked=Resources()))
            return Done("Planned.", new_round=(Round(number=0, plan=REF, size=len(nodes)), nodes))

    services, _ = service(tmp_path, redis_url)
    services._plugins[ACTIONS.group, "Plans"] = Plans()
    record = Record(name="1:a", user="alice", created=0, expires=2**33)
    record = steps.begin(record, Command.SUBMIT, services.settings, ("Plans", "Next"))
    services.store.create(Write(record, request=request("1:a")))

    def run_with(maxmemory_mb):
        services.redis.config_set("maxmemory", maxmemory_mb * MB)
        woken = services.store.update("1:a", lambda record: steps.wake(record, services.settings))
        run_step(services, "Plans", "1:a", woken.step.turn)
        return services.store.require("1:a")

    waiting = run_with(9)
    assert not waiting.rounds and "too little memory left for 10,000 more job(s)" in waiting.note
    assert run_with(20).counts == {"unsubmitted": 10_000}


def test_doctor_and_the_metrics_work_at_maxmemory(tmp_path, redis_url):
    services, _ = service(tmp_path, redis_url)
    services.commands.submit(request("1:a"))
    services.redis.config_set("maxmemory", 1)
    assert verdicts(services).items() >= {"redis": "failed", "room": "failed"}.items()
    values = scrape(services.settings)
    assert (values["redis_up",], values["storage_full", "redis"], values["queued_messages",]) == (1, 1, 1)


def test_doctor_warns_of_a_redis_that_hides_its_memory(tmp_path, redis_url):
    services, _ = service(tmp_path, redis_url)
    services.redis.execute_command("ACL", "SETUSER", "default", "-info")
    services.commands.submit(request("1:fits"))
    assert verdicts(services)["room"] == "warning"


def test_a_worker_loses_no_pushed_task_while_redis_is_at_maxmemory(tmp_path, redis_url):
    services, env = service(tmp_path, redis_url, engine={"processes": 1})
    app, command = services.dispatcher.app, [sys.executable, "-m", "celery", "-A", "worker", "worker"]
    worker = Child("The worker", [*command, "--without-mingle", "--without-gossip"], tmp_path / "log", env)
    try:
        app.send_task(tasks.ENQUEUE, [row(PUSHED[0])])
        worker.wait_until(lambda: services.store.exists(PUSHED[0]) and heartbeats.alive(services.redis))
        worker.wait_until(lambda: any(client["cmd"] == "brpop" for client in services.redis.client_list()))
        worker.process.send_signal(signal.SIGSTOP)
        for name in PUSHED[1:]:
            app.send_task(tasks.ENQUEUE, [row(name)])
        services.redis.config_set("maxmemory", 1)
        worker.process.send_signal(signal.SIGCONT)
        worker.wait_until(lambda: "consumer: " in worker.log.read_text())
        services.redis.config_set("maxmemory", 0)
        worker.wait_until(lambda: set(services.store.names()) == set(PUSHED))
    finally:
        worker.process.kill()
        worker.stop()


def test_a_pushed_task_that_can_be_neither_stored_nor_sent_again_keeps_its_message(tmp_path, redis_url):
    services, _ = service(tmp_path, redis_url)
    tasks.register(services.dispatcher.app, lambda: services)
    task = services.dispatcher.app.tasks[tasks.ENQUEUE]
    services.redis.config_set("maxmemory", 1)
    task.push_request(id="1", args=[row(PUSHED[0])], kwargs={}, called_directly=False)
    with pytest.raises(Reject) as caught:
        task.run(row(PUSHED[0]))
    assert caught.value.requeue
