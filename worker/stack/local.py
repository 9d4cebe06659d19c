"""The local stack: starts a worker, and Redis and a pool unless the settings name existing ones.

Files in the home tell other commands how to reach the stack.
"""

import fcntl
import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

from worker.errors import Fail, SettingsError
from worker.model.base import replace
from worker.settings import Settings
from worker.settings.loading import CONFIG_VARIABLE, POOL_VARIABLE, STACK_FILE, load_settings, running_stack
from worker.stack.children import START_DEADLINE_S, Child, RedisServer, celery_command, write_private
from worker.stack.claim import try_lock
from worker.stack.node import ShownPaths, last_shown, node_for, publish
from worker.store import heartbeats, keys, workers
from worker.store.connection import connect

C = TypeVar("C", bound=Child)

NOTHING = ShownPaths()
LOCAL_POOL_SETTINGS: dict[str, Any] = {
    "sites": {
        "local_pool": True,
        "explain_interval_s": 10,
        "slots_refresh_s": 60,
        "max_surveys": 10_000,
        "collector_rest_s": 120,
    },
    "schedds": {"look_interval_s": 0.4, "collector_refresh_s": 2},
    "jobs": {"gather_s": 15, "retry_delay_s": 0},
    "stageout": {"retry_pause_s": 1},
    # These schedds are the user's own.
    "extra_jdl": {"dag_attributes": ["*"]},
}


@dataclass
class Stack:
    settings: Settings
    children: list[Child] = field(default_factory=list)
    cleanup: ExitStack = field(default_factory=ExitStack)

    def adopt(self, child: C) -> C:
        self.children.append(child)
        self.cleanup.callback(child.stop)
        return child

    def start_celery(self, name: str, *arguments: str) -> Child:
        home = self.settings.home_path
        command = celery_command(*arguments)
        environment = os.environ | _place(self.settings)
        return self.adopt(Child(name, command, home / f"{arguments[0]}.log", environment))

    def supervise(self) -> None:
        for child in self.children:
            if child.revive():
                print(f"{child.name} had stopped, and was started again. See {child.log}.", file=sys.stderr)


@contextmanager
def own_stack(
    settings: Settings, shown: ShownPaths = NOTHING, before_worker: Callable[[Stack], None] | None = None
) -> Iterator[Stack]:
    """Start a stack for `up`. `settings` must not include those of a running stack.

    What `before_worker` starts is stopped after the worker.
    """
    with _home_lock(settings) as lock:
        if lock is None:
            raise Fail(
                f"A stack is already running in {settings.home_path}. Use it, or set another TASKWORKER_HOME."
            )
        with _started(settings, shown, before_worker) as stack:
            yield stack


@contextmanager
def any_stack(settings: Settings, shown: ShownPaths = NOTHING) -> Iterator[Stack]:
    """For `run`: use the service that is there, or else start one."""
    if settings.redis_url and heartbeats.alive(connect(settings)):
        yield Stack(load_settings())
        return
    with _home_lock(settings) as lock, (settings.home_path / "guests.lock").open("w") as guests:
        if lock is None:
            fcntl.flock(guests, fcntl.LOCK_SH)
            yield Stack(load_settings())
            return
        with _started(settings, shown) as stack:
            announce(stack)
            yield stack
            if not try_lock(guests):
                print("Waiting for other runs that use this stack.", file=sys.stderr)
                fcntl.flock(guests, fcntl.LOCK_EX)
            _end_idle_worker(stack.children[-1], stack.settings)


def _end_idle_worker(worker: Child, settings: Settings) -> None:
    """Kill the worker if all tasks have ended, which saves the two seconds of Celery's own shutdown.

    The housekeeper notices that its worker is gone, and frees its locks.
    """
    redis = connect(settings)
    if redis.zcard(keys.ALL) == redis.zcard(keys.ENDED):
        worker.process.kill()
        name, give_up = workers.worker_id(worker.process.pid), time.monotonic() + 2
        while name in heartbeats.alive(redis) and time.monotonic() < give_up:
            time.sleep(0.02)


@contextmanager
def stored_records(settings: Settings) -> Iterator[Settings]:
    """For commands that only read: open the records of a stack that has been stopped."""
    with _home_lock(settings) as lock, ExitStack() as cleanup:
        if lock is None:
            yield load_settings()
            return
        server = Stack(settings, cleanup=cleanup).adopt(RedisServer(settings.home_path / "redis"))
        server.wait_until(server.answers)
        yield replace(settings, redis_url=server.url)


def announce(stack: Stack) -> Path:
    """Write the env file, whose presence says that the stack is ready."""
    settings = stack.settings
    exports = {
        **_place(settings),
        CONFIG_VARIABLE: os.path.abspath(config) if (config := os.environ.get(CONFIG_VARIABLE)) else None,
        "CONDOR_CONFIG": settings.condor_config,
        "BROKER_URL": settings.redis_url,
    }
    path = settings.home_path / "env"
    write_private(
        path, "".join(f"export {name}={shlex.quote(value)}\n" for name, value in exports.items() if value)
    )
    stack.cleanup.callback(path.unlink, missing_ok=True)
    return path


def _place(settings: Settings) -> dict[str, str]:
    """Return the variables that lead to this stack, whichever pool the home's next task is for."""
    return {"TASKWORKER_HOME": str(settings.whole_home), POOL_VARIABLE: settings.pool}


@contextmanager
def _home_lock(settings: Settings) -> Iterator[IO[str] | None]:
    """Yield the lock for starting servers in the home, or None once another process's stack is ready."""
    home = settings.home_path
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    give_up = time.monotonic() + 2 * START_DEADLINE_S
    with (home / "stack.lock").open("w") as lock:
        while not try_lock(lock):
            if running_stack(home) is not None and (home / "env").exists():
                yield None
                return
            if time.monotonic() > give_up:
                raise Fail(f"Another taskworker command has locked {home}, and its stack is still not ready.")
            time.sleep(0.1)
        (home / "env").unlink(missing_ok=True)
        yield lock


def _with_unfinished(shown: ShownPaths, settings: Settings) -> ShownPaths:
    """Add the paths that unfinished tasks could see, since the stack resumes those tasks."""
    from worker.services import Services
    from worker.stack.task_paths import inputs_of, unfinished_tasks

    services = Services(settings)
    if not (names := unfinished_tasks(services)):
        return shown
    again = [folder for folder in last_shown(settings) if folder not in shown.folders]
    for folder in again:
        print(f"Jobs still see {folder}, since tasks that could see it have not ended.", file=sys.stderr)
    return ShownPaths((*shown.folders, *again), (*shown.named, *inputs_of(services, names)))


@contextmanager
def _started(
    settings: Settings, shown: ShownPaths, before_worker: Callable[[Stack], None] | None = None
) -> Iterator[Stack]:
    from worker.engine.startup import check_plugins
    from worker.services import Services
    from worker.stack.pool import Pool

    if settings.uses_existing_pool and not (settings.collector and settings.schedds.weights):
        raise SettingsError(
            'Settings: with pool = "existing" and redis_url, a worker needs collector and schedds.weights '
            "too. Without redis_url, both are found."
        )
    check_plugins(Services(settings, offline=True))
    home, stack = settings.home_path, Stack(settings)
    with stack.cleanup:
        provided: dict[str, Any] = {}
        if not settings.redis_url:
            server = stack.adopt(RedisServer(home / "redis"))
            server.wait_until(server.answers)
            provided["redis_url"] = server.url
        pool = None
        if not settings.collector:
            shown = _with_unfinished(shown, replace(settings, **provided))
            node = node_for(shown, settings)
            publish(node, shown, home)
            pool = stack.adopt(Pool(home / "pool", node=node))
            provided |= LOCAL_POOL_SETTINGS | {
                "collector": pool.collector,
                "condor_config": str(pool.client_config),
            }
        write_private(home / STACK_FILE, json.dumps({"format": 1, "settings": provided}))
        stack.cleanup.callback((home / STACK_FILE).unlink, missing_ok=True)
        fcntl.flock(stack.cleanup.enter_context((home / STACK_FILE).open()), fcntl.LOCK_EX)
        stack.settings = load_settings()

        redis = connect(stack.settings)
        redis.ping()
        if before_worker:
            before_worker(stack)
        quiet = ("--without-mingle", "--without-gossip")
        worker = stack.start_celery("The worker", "worker", "--hostname", f"local-{os.getpid()}@%h", *quiet)
        if pool:
            pool.wait_until(pool.is_complete)
        worker.wait_until(lambda: workers.worker_id(worker.process.pid) in heartbeats.alive(redis))
        if pool:
            services = Services(stack.settings)
            services.directory.refresh()
            for schedd in services.directory.listed():
                services.stats.set_reachable(schedd)
            services.condor.close()
        yield stack
