"""A running worker on a real pool, while Redis loses its master or is full, or the artifact store is."""

import os
import signal

import pytest
from redis import Redis

from tests.support.faults import FAULTY, struck, submit_with
from tests.support.gate import Gate
from tests.support.production import page, start_unit
from tests.support.sentinel import Sentinels
from tests.support.small_disk import small_disk
from tests.support.waiting import eventually
from worker.model.record import RoundState
from worker.stack.children import free_port
from worker.store import keys


def runs(pool, name):
    return sorted((str(ad["CRAB_Id"]), ad["ExitCode"], ad["NumJobStarts"]) for ad in pool.nodes(name))


@pytest.mark.long
def test_tasks_outlive_two_masters_and_no_dag_starts_on_an_unconfirmed_commit(deploy, pool, tmp_path):
    port = free_port()
    with Sentinels(tmp_path / "sentinels", replicas=2, tls=True, db=1) as redis:
        settings = {
            "redis_url": redis.url,
            "storage": {"replica_wait_s": 2},
            "monitoring": {"flower_port": port},
        }
        service = deploy(settings | {"engine": {"lease_s": 6, "grace_s": 3, "processes": 3}}, worker=False)
        worker, gate = service.start_worker(FAULTY), Gate(pool)
        doomed = service.submit(service.task("sleep 600"))
        running = service.submit(service.task(gate.wait, jobs=2))
        for name in (doomed, running):
            eventually(lambda name=name: pool.nodes(name), "jobs in the queue")

        late = submit_with(service, "stall-after-submit")
        [stalled] = eventually(lambda: struck(service, late), "the DAG to be submitted")
        first, second = redis.replicas
        with first.frozen(), second.frozen():
            os.kill(stalled, signal.SIGCONT)
            service.until(late, lambda record: "No replica of Redis confirmed" in record.note)
            assert {(dag["NumJobStarts"], dag.get("StageInFinish")) for dag in pool.dags(late)} == {(0, None)}
        redis.wait_until_sound()

        service.services.commands.kill(doomed)
        just_in = service.submit(service.task())
        gone = [redis.kill_master()]
        gate.open(2)
        redis.wait_until_sound()
        gone.append(redis.kill_master())
        assert service.wait(doomed)["status"] == "KILLED" and not pool.live(doomed)
        for server in gone:
            redis.bring_back(server, wait=False)
        for name, jobs in ((running, "12"), (late, "1"), (just_in, "1")):
            assert service.wait(name)["status"] == "COMPLETED"
            eventually(lambda name=name: not pool.live(name), "strays to be swept")
            assert runs(pool, name) == [(job, 0, 1) for job in jobs]
        assert worker.process.poll() is None

        (tmp_path / "logins").write_text("alice:s3cret\n")
        folders = {"CREDENTIALS_DIRECTORY": str(tmp_path), "STATE_DIRECTORY": str(tmp_path)}
        start_unit(service, "taskworker-flower", **folders)
        redis.wait_until_sound()
        assert "The master has 2, and a write was confirmed" in service.cli("doctor").stdout

        def flower(path):
            return page(f"http://127.0.0.1:{port}/{path}", auth=("alice", "s3cret"))

        redis.sentinels[0].kill()
        workers = eventually(
            lambda: (text := flower("api/workers?refresh=1").text) and "w0@test" in text and text
        )
        service.kill_worker(worker)
        service.submit(service.task())
        assert flower("api/queues/length").json()["active_queues"][0]["messages"] >= 1
        for text in (workers, flower("broker").text, service.worker_log()):
            assert "w0rd" not in text and "nel;pw" not in text


def test_a_worker_starts_kills_and_frees_room_while_redis_and_the_store_are_full(deploy, pool, tmp_path):
    with small_disk(tmp_path / "disk", 20) as disk:
        service, gate = deploy({"artifacts_url": str(disk)}), Gate(pool)
        doomed = service.submit(service.task("sleep 600"))
        script = f"{gate.wait}head -c 8M /dev/urandom >o"
        large = service.submit(service.task(script, JobType={"outputFiles": ["o"]}))
        for name in (doomed, large):
            service.until(
                name, lambda record: record.rounds and record.rounds[0].state is not RoundState.PLANNED
            )
        service.services.artifacts.of(doomed).put(os.urandom(18 << 20))
        gate.open()
        service.until(large, lambda record: "artifact store is full" in str(record.holdups))

        service.kill_worker(service.workers[0])
        plain = Redis.from_url(service.redis.url)
        plain.setrange("ballast", 100 << 20, "x")
        plain.config_set("maxmemory", int(plain.info("memory")["used_memory"] / 0.93))
        assert "is full" in service.cli("submit", service.task(), check=2).stderr
        report = service.cli("doctor", check=1).stdout
        assert "FAILED   room: Redis is full" in report
        assert f"waiting for results: 1 task(s) wait: {large}" in report
        service.cli("kill", doomed)
        service.start_worker(TASKWORKER_STORAGE__MIN_KEEP_DAYS="0")

        # The killed task is deleted, which makes room for the other's result. Then that one is deleted too.
        eventually(lambda: not service.store.names(), service.worker_log)
        assert not pool.live(doomed) and runs(pool, large) == [("1", 0, 1)]
        eventually(lambda: not any(disk.iterdir()), "the store to be empty")
        assert not plain.exists(keys.task(large), keys.DISCARDED)
        log = service.worker_log()
        assert "Redis is away" not in log and "Traceback" not in log
