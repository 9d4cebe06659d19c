"""The process that keeps Redis and a worker in the background: `python -m worker.stack.supervisor <lock>`.

The worker runs while a task is live or a listener is owed an event. Redis runs then too, and while a command
uses it. Both end with this process. <lock> is the descriptor of the stack's lock, which the command that
started us has taken.
"""

import fcntl
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from redis import Redis, RedisError

from worker import clock
from worker.condor.own_pool import log_in, renew_tokens
from worker.contracts.registry import LISTENERS
from worker.errors import Fail, TaskWorkerError
from worker.model.base import replace
from worker.model.record import Record
from worker.services import Services
from worker.settings import Settings
from worker.settings.loading import load_settings, with_settings
from worker.stack.children import Child, RedisServer, celery_command
from worker.stack.claim import Claim, Home, try_lock
from worker.store import heartbeats, keys, workers
from worker.store.campaigns import is_over
from worker.store.events import EventQueue
from worker.store.restarts import Restarts
from worker.store.tasks import TaskStore

TICK_S = 0.2
CATCH_UP_S = 90
"""After this long commands are answered, though results may still be on their way from the schedd."""
MAX_POLLS = 5
TIDYING_S = 6
"""The housekeeper takes up to 5 s to see that a recurring action is due."""
TOKEN_CHECK_S = 5
TOKEN_RETRY_S = 60
MAX_DEATHS, DEATHS_WITHIN_S = 5, 600
"""A machine that keeps killing the processes is not fought. The next command starts them again."""

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def live_tasks(redis: Redis) -> list[str]:
    """Return the tasks that have not ended, or that have a DAG or results at a schedd.

    Return none if all of them only wait for their user to mend an input task, which may take weeks.
    """
    unended: Any = redis.zdiff([keys.ALL, keys.ENDED, keys.UNREADABLE])
    names, store = [name.decode() for name in unended], TaskStore(redis)

    def awaits_its_user(record: Record) -> bool:
        if not (record.step and record.step.parked):
            return False
        return not (record.live_rounds or record.files_on_their_way) and is_over(store, record)

    records = (record for name in names for record in store.get_many([name]))
    return [] if all(map(awaits_its_user, records)) else names


def owes_events(services: Services) -> bool:
    """Whether a listener that is in use has yet to get an event. After hooks.keep_days it is dropped."""
    owed = EventQueue(services.redis).owed()
    return any(count and name in services.hooks(LISTENERS) for name, count in owed.items())


def needs_worker_now(record: Record) -> bool:
    """Whether a step is running or due, as opposed to waiting for jobs or for its next try."""
    step = record.step
    if step is None:
        return False
    return (step.overdue or math.inf) <= clock.now() if step.parked else step.due <= clock.now()


class _ChildDied(Exception):
    pass


class Supervisor:
    def __init__(self, settings: Settings, claim: Claim, lock: int) -> None:
        self._services = Services(settings)
        self._home = Home(settings.home_path)
        self._claim = claim
        self._lock = lock
        self._guests = self._home.guests_lock()
        self._server: RedisServer | None = None
        self._worker: Child | None = None
        self._deaths: list[float] = []
        self._next_token_check = 0.0
        self._has_tidied = False

    def run(self) -> None:
        """Return when no task is live and no command runs, with the commands locked out."""
        while True:
            try:
                self._keep_redis()
                if self._has_work():
                    self._work()
                elif try_lock(self._guests):
                    if not self._has_work():  # a command may have submitted and left just now
                        return
                    fcntl.flock(self._guests, fcntl.LOCK_UN)
            except (RedisError, _ChildDied) as error:
                now = time.monotonic()
                self._deaths = [now, *(at for at in self._deaths if at > now - DEATHS_WITHIN_S)]
                if len(self._deaths) > MAX_DEATHS:
                    raise Fail(f"{error} That has happened too often.") from None
                _log(f"{error} Starting again.")
            time.sleep(TICK_S)

    def must_stop(self) -> bool:
        """Whether `taskworker down` asks for it from another machine, or has taken the home over."""
        try:
            return self._home.has(self._home.down) or not self._has_claim()
        except OSError as error:  # a disk may come back, and a deleted home does not
            return isinstance(error, FileNotFoundError)

    def stop(self) -> None:
        """A step or a recurring action may be cut off at any point, and Redis has every write on disk."""
        for child in (self._worker, self._server):
            if child:
                child.kill()
        # If commands are waiting, they start the next Redis at the same socket.
        with suppress(FileNotFoundError):
            if self._has_claim() and (self._home.has(self._home.down) or try_lock(self._guests)):
                self._guests.close()
                self._home.release(self._claim)

    def _has_claim(self) -> bool:
        claim = self._home.claim()
        return bool(claim and claim.folder == self._claim.folder)

    def _redis_runs(self) -> bool:
        return bool(self._server and self._server.process.poll() is None and self._claim.socket_path.exists())

    def _keep_redis(self) -> None:
        if self._redis_runs():
            return
        if self._server:
            self._server.kill()
        if not self._claim.make_folder():
            raise Fail(f"{self._claim.folder} is no longer ours.")
        self._server = RedisServer(self._home.path / "redis", self._claim.socket_path, [self._lock])
        self._server.wait_until(self._server.answers)

    def _is_live(self) -> bool:
        return bool(live_tasks(self._services.redis))

    def _has_work(self) -> bool:
        """Deleted tasks' DAGs get one try for each start: their schedd may be gone."""
        deletions, schedds = self._services.store.deletions, self._services.settings.schedds.weights
        if self._is_live() or owes_events(self._services):
            return True
        return not self._has_tidied and any(deletions.unwanted(schedd, 1) for schedd in schedds)

    def _work(self) -> None:
        try:
            self._start_worker()
            self._catch_up()
            self._home.caught_up.touch()
            while True:
                self._wait(lambda: not self._is_live(), math.inf)
                if self._tidy():
                    return
        finally:
            self._home.caught_up.unlink(missing_ok=True)
            if self._worker:
                self._worker.kill()

    def _start_worker(self) -> None:
        services = self._services = Services(self._with_earlier_schedds())
        settings, redis = services.settings, services.redis
        for schedd in settings.schedds.weights:
            services.stats.set_reachable(schedd)
            try:
                log_in(settings, schedd)
            except Fail as error:  # the tasks show that the schedd does not answer
                _log(str(error))
        with suppress(TaskWorkerError):
            services.directory.refresh()  # a schedd that has restarted has a new address
        services.condor.close()
        workers.forget_all(redis)
        quiet = ("--without-mingle", "--without-gossip", "--without-heartbeat")
        command, log = celery_command("worker", *quiet), self._home.path / "worker.log"
        self._worker = Child("The worker", command, log, with_settings(os.environ, settings))
        self._worker.wait_until(lambda: heartbeats.alive(redis))

    def _with_earlier_schedds(self) -> Settings:
        """Add the schedds that still have something of a task, with the weight 0, so they get no new DAG."""
        settings = self._services.settings
        earlier = {
            round_.schedd: 0.0
            for record in self._live_records()
            for round_ in record.rounds
            if round_.schedd and (round_.live or round_.uncollected)
        }
        schedds = replace(settings.schedds, weights=earlier | settings.schedds.weights)
        return replace(settings, schedds=schedds)

    def _live_records(self) -> list[Record]:
        return self._services.store.get_many(live_tasks(self._services.redis))

    def _catch_up(self) -> None:
        """Poll until no round changes its state. The first poll may only mark a DAG as ended."""
        store, give_up = self._services.store, time.monotonic() + CATCH_UP_S

        def is_calm() -> bool:
            to_collect = store.up_to(keys.TO_COLLECT, clock.now(), 1)
            return not (to_collect or any(map(needs_worker_now, self._live_records())))

        before = None
        for _ in range(MAX_POLLS if store.watched_schedds() or store.sizes([keys.TO_COLLECT])[0] else 0):
            self._poll()
            self._wait(is_calm, give_up - time.monotonic())
            states = {r.name: [round_.state for round_ in r.rounds] for r in self._live_records()}
            if not states or states == before or time.monotonic() > give_up:
                return
            before = states

    def _poll(self) -> None:
        """Have the worker poll the schedds now, and wait until each has answered or failed to."""
        services, restarts = self._services, Restarts(self._services.redis)
        schedds = {*services.directory.listed(), *services.store.watched_schedds()}
        restarts.forget_compared(schedds)

        def is_done() -> bool:
            waiting = [s for s in restarts.not_compared(schedds) if not services.stats.get(s).unreachable]
            workers.make_due(services.redis, "LookAtSchedds", waiting)
            return not waiting

        self._wait(is_done, CATCH_UP_S)

    def _tidy(self) -> bool:
        """Let the worker free the spool folders and tell the listeners. Return False if a task has come."""
        self._poll()  # which marks the DAGs as collected
        schedds = self._services.directory.listed()
        for _ in range(2):  # a deleted task's DAGs are removed, and then found to be gone
            for action in ("TidySpools", "SweepStrays"):
                workers.make_due(self._services.redis, action, schedds)
            if self._wait(self._is_live, TIDYING_S):
                return False
        self._wait(lambda: self._is_live() or not owes_events(self._services), math.inf)
        if self._is_live():
            return False
        self._has_tidied = True
        return True

    def _wait(self, done: Callable[[], bool], seconds: float) -> bool:
        began = time.monotonic()
        while not done():
            if not self._redis_runs():
                raise _ChildDied("Redis has ended.")
            if self._worker and self._worker.process.poll() is not None:
                raise _ChildDied("The worker has ended.")
            self._renew_tokens()
            if (waited := time.monotonic() - began) > seconds:
                return False
            time.sleep(min(TICK_S + waited / 30, 1))
        return True

    def _renew_tokens(self) -> None:
        if time.monotonic() > self._next_token_check:
            self._next_token_check = time.monotonic() + TOKEN_CHECK_S
            try:
                renew_tokens(self._services.settings)
            except Fail as error:
                self._next_token_check += TOKEN_RETRY_S
                _log(str(error))


def _log(text: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=sys.stderr, flush=True)


def main(lock: int) -> None:
    if os.fork():  # so that no command has to reap us
        os._exit(0)
    settings = load_settings()
    home = Home(settings.home_path)
    claim = home.claim()
    assert claim
    supervisor = Supervisor(settings, claim, lock)

    def leave(*_: object) -> None:
        _ignore_signals()
        raise KeyboardInterrupt

    try:
        for number in _STOP_SIGNALS:
            signal.signal(number, leave)
        signal.signal(signal.SIGALRM, lambda *_: leave() if supervisor.must_stop() else None)
        signal.setitimer(signal.ITIMER_REAL, 1, 1)
        home.note(replace(claim, pid=os.getpid()))
        supervisor.run()
    except KeyboardInterrupt:
        pass
    except TaskWorkerError as error:
        _log(str(error))
    finally:
        _ignore_signals()
        supervisor.stop()


def _ignore_signals() -> None:
    for number in (*_STOP_SIGNALS, signal.SIGALRM):
        signal.signal(number, signal.SIG_IGN)


if __name__ == "__main__":
    main(int(sys.argv[1]))
