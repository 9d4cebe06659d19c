"""The faults that last. Each strikes alone: the service must name it within a minute, and be well after it.

Two workers run, and a task whose job never ends.
"""

import time
from contextlib import ExitStack, contextmanager, suppress

from redis import RedisError

from tests.chaos.faults import fill
from tests.support.stopped import consumer_cancelled, frozen, name_of
from worker.cli.repair import rebuild
from worker.health import Kind, health
from worker.store import keys
from worker.store.heartbeats import interval_s

MINUTE_S = 60
_OF_WORKERS = {Kind.NO_WORKER, Kind.WORKER, Kind.HOUSEKEEPER, Kind.STEPS, Kind.RECURRING}


class LastingFaults:
    """Each fault is a context manager that yields the kind and the subject of the problem that it causes."""

    KINDS = (
        *("freeze_worker", "freeze_steps", "freeze_housekeeper", "freeze_all_of_a_worker", "cancel_consumer"),
        *("kill_workers", "freeze_schedd", "drain_schedds", "hold_dag", "fill_store", "damage_record"),
        "lose_master",
    )

    def __init__(self, service, sentinels, store, findings, keep_two_workers):
        self._service, self._services, self._pool = service, service.services, service.pool
        self._sentinels, self._store, self._findings = sentinels, store, findings
        self._keep_two_workers = keep_two_workers

    def strike_each(self, kinds, progress):
        if not kinds:
            return
        self._keep_two_workers()
        self._task = self._service.submit(self._service.task("sleep 3600"))
        self._schedd = self._service.until(self._task, lambda record: record.counts.get("running")).schedd
        self._expect(self._findings.false_alarm, "the start", lambda found: not found)
        for kind in kinds:
            time.sleep(2 * interval_s(self._service.settings))  # or the last fault's silence would count
            with getattr(self, kind)() as problem:
                bad_s = self._expect(
                    self._findings.fault_not_named, kind, lambda found, one=problem: one in found
                )
            good_s = self._expect(self._findings.false_alarm, kind, lambda found: not found)
            progress(f"{kind}: named after {bad_s:.0f} s, and well {good_s:.0f} s after its end")
        self._services.commands.kill(self._task)
        self._service.wait(self._task)

    def expect_no_problem_of_workers(self):
        """The faults of the whole run may leave tasks and DAGs to look after, but the workers must work."""
        self._expect(
            self._findings.false_alarm, "the end", lambda found: not _OF_WORKERS & {kind for kind, _ in found}
        )

    def _expect(self, otherwise, when, holds):
        began, problems = time.monotonic(), None
        while time.monotonic() < began + MINUTE_S:
            with suppress(RedisError):
                problems = health(self._services).problems
                if holds({(problem.kind, problem.subject) for problem in problems}):
                    break
            time.sleep(0.5)
        else:
            otherwise.append((when, problems))
        return time.monotonic() - began

    def _workers(self):
        return [worker for worker in self._service.workers if worker.process.poll() is None]

    @contextmanager
    def _frozen(self, kind, *parts):
        with frozen(worker := self._workers()[0], *parts):
            yield kind, name_of(worker)

    def freeze_worker(self):
        return self._frozen(Kind.WORKER, "main", "steps")

    def freeze_steps(self):
        return self._frozen(Kind.WORKER, "steps")

    def freeze_housekeeper(self):
        return self._frozen(Kind.HOUSEKEEPER, "housekeeper")

    def freeze_all_of_a_worker(self):
        return self._frozen(Kind.WORKER, "main", "steps", "housekeeper")

    @contextmanager
    def cancel_consumer(self):
        with consumer_cancelled(self._service, worker := self._workers()[0]):
            yield Kind.WORKER, name_of(worker)

    @contextmanager
    def kill_workers(self):
        for worker in self._workers():
            self._service.kill_worker(worker)
        yield Kind.NO_WORKER, ""
        self._keep_two_workers()

    @contextmanager
    def freeze_schedd(self):
        with self._pool.frozen(self._schedd):
            yield Kind.SCHEDD_UNREACHABLE, self._schedd

    @contextmanager
    def drain_schedds(self):
        with ExitStack() as resuming:
            for schedd in self._pool.schedds:
                self._services.stats.set_drained(schedd, True)
                resuming.callback(self._services.stats.set_drained, schedd, False)
            yield Kind.NO_SCHEDD, ""

    @contextmanager
    def hold_dag(self):
        dag = f'CRAB_ReqName =?= "{self._task}" && CRAB_DAGType =?= "BASE"'
        self._pool.act(self._schedd, "Hold", dag)
        yield Kind.HELD_UP, "release"
        self._pool.act(self._schedd, "Release", dag)

    @contextmanager
    def fill_store(self):
        fill(ballast := self._store.with_name("ballast"))
        yield Kind.STORAGE_FULL, "artifacts"
        ballast.unlink()

    @contextmanager
    def damage_record(self):
        with self._services.redis.pipeline() as pipeline:
            pipeline.hset(keys.task(self._task), "record", b"{").hincrby(keys.task(self._task), "revision")
            pipeline.execute()
        yield Kind.UNREADABLE, ""
        rebuild(self._services, self._task)

    @contextmanager
    def lose_master(self):
        old = self._sentinels.kill_master(wait=False)
        yield Kind.NO_REPLICA, ""
        self._sentinels.bring_back(old)
