"""The faults. Each acts on processes and queues of the run itself, and says whether it found a victim."""

import signal
import time
from contextlib import suppress

import psutil

from worker.stack.pool import SCHEDDS

# kombu keeps a list for each priority.
QUEUES = ["celery\x06\x166", "celery\x06\x163", "celery"]


class Faults:
    KINDS = (
        *("kill_child", "kill_worker", "kill_redis", "kill_schedd", "kill_dagman", "freeze_schedd"),
        *("drop_message", "repeat_message"),
    )

    def __init__(self, service, rng, start_worker):
        self._service = service
        self._rng = rng
        self._start_worker = start_worker
        self._thaws = []

    def thaw(self, everything=False):
        for when, process in list(self._thaws):
            if everything or when < time.monotonic():
                self._thaws.remove((when, process))
                _send(process, signal.SIGCONT)

    def _a_worker(self):
        return self._rng.choice([worker for worker in self._service.workers if worker.process.poll() is None])

    def kill_child(self):
        """A process of the worker's pool, or its housekeeper."""
        children = psutil.Process(self._a_worker().process.pid).children()
        return bool(children) and _send(self._rng.choice(children), signal.SIGKILL)

    def kill_worker(self):
        self._service.kill_worker(self._a_worker())
        self._start_worker()
        return True

    def kill_redis(self):
        redis = self._service.redis
        redis.process.kill()
        redis.process.wait()
        time.sleep(self._rng.uniform(0.1, 2))
        redis.revive()
        redis.wait_until(redis.answers)
        return True

    def kill_schedd(self):
        return _send(self._service.pool.schedd_process(self._rng.choice(SCHEDDS)), signal.SIGKILL)

    def freeze_schedd(self):
        schedd = self._service.pool.schedd_process(self._rng.choice(SCHEDDS))
        self._thaws.append((time.monotonic() + self._rng.uniform(2, 14), schedd))
        return _send(schedd, signal.SIGSTOP)

    def kill_dagman(self):
        dagmans = self._service.pool.processes("condor_dagman")
        return bool(dagmans) and _send(self._rng.choice(dagmans), signal.SIGKILL)

    def drop_message(self):
        return self._service.services.redis.brpop(QUEUES, timeout=2) is not None

    def repeat_message(self):
        redis = self._service.services.redis
        taken = redis.brpop(QUEUES, timeout=2)
        return taken is not None and bool(redis.rpush(taken[0], taken[1], taken[1], taken[1]))


def _send(process, number):
    with suppress(psutil.NoSuchProcess):
        process.send_signal(number)
        return True
    return False
