"""What commands do about the Redis and the worker of an existing pool: start them, wait for them, stop them.

They run under the supervisor, which starts the worker whenever a task is live.
"""

import fcntl
import hashlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec
from redis import Redis, RedisError

from worker.condor.own_pool import OwnPool, log_in
from worker.errors import Fail
from worker.model.base import dump, load, replace
from worker.settings import Settings
from worker.settings.loading import with_settings
from worker.stack.children import redis_program, write_private
from worker.stack.claim import Claim, Home, try_lock
from worker.stack.supervisor import CATCH_UP_S, live_tasks
from worker.store import workers

SUPERVISOR = "worker.stack.supervisor"
MAX_STARTS = 3
PATIENCE_S = 3 * CATCH_UP_S
OTHER_HOST_S = 2
"""How long a command waits for another machine's claim to go, which may just be ending."""
DOWN_S = 10
POOL_KNOWN_S = 60
"""A script that submits many tasks looks for the user's schedd this often."""

_CREDENTIALS = re.compile("_CONDOR_.*|CONDOR_CONFIG|X509_.*|KRB5CCNAME|BEARER_TOKEN.*", re.IGNORECASE)


class Background:
    """One command's use of them. Redis does not stop by itself until this is closed."""

    def __init__(self, settings: Settings) -> None:
        self._named = _with_full_paths(settings)
        self._home = Home(settings.home_path)
        self._pool_file = settings.home_path / "pool.json"
        self._guests: IO[str] | None = None
        self._claim: Claim | None = None
        self._redis: Redis | None = None
        self._found_at = -float("inf")
        self.settings = self._named
        """Once Redis runs: with its address, and with the pool that was last found."""

    def close(self) -> None:
        for opened in (self._redis, self._guests):
            if opened:
                opened.close()
        self._guests = self._claim = self._redis = None

    def start(self) -> None:
        """Return when Redis answers."""
        self._await(lambda: True)

    def catch_up(self) -> None:
        """Return when the records of the live tasks show what has happened at their schedds."""
        self._await(lambda: self._home.caught_up.exists() or not (self._redis and live_tasks(self._redis)))

    def prepare_for_jobs(self) -> None:
        """Find the user's schedd, and see that the worker has this command's settings and credentials."""
        self._join()
        if time.monotonic() > self._found_at + POOL_KNOWN_S:
            if (claim := self._home.claim()) and not claim.is_here:
                self.start()  # which says where they run
            found, last = log_in(self._named), self._last_pool()
            owners = tuple(sorted({*found.owners, *(last.owners if last else ())}))
            write_private(self._pool_file, dump(replace(found, owners=owners)).decode())
            self._found_at = time.monotonic()
        digest = _digest(self._with_pool())

        def has_our_settings() -> bool:
            claim = self._home.claim()
            if claim and claim.digest != digest:
                _signal(self._home, claim, signal.SIGTERM)
            return bool(claim and claim.digest == digest)

        self._await(has_our_settings)
        self._connect(self._claim)
        assert self._redis
        workers.publish(self._redis, self.settings)

    def _join(self) -> None:
        if self._guests:
            return
        for folder in (self._named.whole_home, self._home.path):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        self._home.path.chmod(0o700)
        guests = self._home.guests_lock()
        try:
            fcntl.flock(guests, fcntl.LOCK_SH)  # waits for a supervisor that is stopping
        except OSError as error:
            raise Fail(
                f"Files in {self._home.path} cannot be locked: {error.strerror}. "
                "Set TASKWORKER_HOME to a folder on another disk."
            ) from None
        self._guests = guests

    def _await(self, ready: Callable[[], bool]) -> None:
        self._join()
        is_new, starts, began = self._claim is None, 0, time.monotonic()
        while True:
            with suppress(RedisError):
                if self._answers() and ready():
                    return
            if not is_new and self._home.has(self._home.down):
                raise Fail(
                    "`taskworker down` has stopped Redis and the worker. Jobs run on, and the next command "
                    "follows them again."
                )
            waited, claim = time.monotonic() - began, self._home.claim()
            if claim and not claim.is_here:
                if waited > OTHER_HOST_S:
                    raise Fail(_elsewhere(self._home, claim))
            else:
                with self._home.stack_lock() as lock:
                    if try_lock(lock):
                        if (starts := starts + 1) > MAX_STARTS:
                            raise Fail(f"Redis and the worker do not stay up. {self._end_of_log()}")
                        claim = self._spawn(lock)
                if claim and not (self._claim and self._claim.folder == claim.folder):
                    self._connect(claim)
            if waited > PATIENCE_S:
                raise Fail(
                    "Redis and the worker are not ready. After `taskworker down`, the next command starts "
                    f"them anew. {self._end_of_log()}"
                )
            time.sleep(min(0.02 + waited / 20, 0.3))

    def _answers(self) -> bool:
        if not (self._redis and self._claim and self._claim.has_folder()) or self._home.down.exists():
            return False
        return bool(self._redis.ping())

    def _connect(self, claim: Claim | None) -> None:
        assert claim
        self._claim = claim
        self._redis = Redis.from_url(claim.redis_url, retry=None, socket_timeout=15)
        self.settings = replace(self._with_pool(), redis_url=claim.redis_url)

    def _last_pool(self) -> OwnPool | None:
        try:
            return load(self._pool_file.read_bytes(), OwnPool)
        except (FileNotFoundError, ValueError):
            return None

    def _with_pool(self) -> Settings:
        """Only a command that sends jobs looks for the pool, so that any shell can follow the tasks."""
        pool = self._last_pool()
        return pool.applied_to(self._named) if pool else self._named

    def _spawn(self, lock: IO[str]) -> Claim | None:
        redis_program()
        settings = self._with_pool()
        if claim := self._home.claim_here(_digest(settings)):
            for stale in (self._home.caught_up, self._home.down):
                stale.unlink(missing_ok=True)
            with self._home.log.open("ab") as log:
                subprocess.run(
                    [sys.executable, "-P", "-m", SUPERVISOR, str(lock.fileno())],
                    env=with_settings(_environment(), replace(settings, redis_url=claim.redis_url)),
                    cwd=self._home.path,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                )
        return claim

    def _end_of_log(self) -> str:
        with self._home.log.open("a+", errors="replace") as log:
            log.seek(0)
            return f"The end of {self._home.log}:\n{''.join(log.readlines()[-7:]).rstrip()}"


def stop(settings: Settings, *, force: bool) -> str | None:
    """Stop Redis and the worker, on whichever machine they run, and return that machine's name."""
    home = Home(settings.home_path)
    if not home.path.is_dir() or not (first := home.claim()):
        return None
    home.down.touch()
    began = time.monotonic()
    while (claim := home.claim()) and claim.folder == first.folder:
        is_late = time.monotonic() > began + DOWN_S
        if claim.is_here:
            with home.stack_lock() as lock:
                if try_lock(lock):
                    if home.claim() == claim:
                        home.release(claim)
                    continue
            home.down.touch()  # a command that was starting them has removed it
            _signal(home, claim, signal.SIGKILL if is_late else signal.SIGTERM)
            if time.monotonic() > began + 2 * DOWN_S:
                raise Fail(f"Some process still has {home.path / 'stack.lock'} locked.")
        elif is_late and force:
            home.take_over()
        elif is_late:
            raise Fail(
                f"Nothing on {claim.host} has answered within {DOWN_S} s. If that machine is gone, or the "
                "processes were killed there, take over with `taskworker down --force`."
            )
        time.sleep(0.1)
    return first.host


def _elsewhere(home: Home, claim: Claim) -> str:
    return (
        f"The Redis of {home.path} runs on {claim.host}, and a second one would damage its files. Log in "
        "there, or stop it from here with `taskworker down`. If that machine is gone, take over with "
        "`taskworker down --force`. Jobs run on either way, and the next command follows them from here."
    )


def _signal(home: Home, claim: Claim, number: int) -> None:
    """Signal the supervisor, unless its process id has passed to another program."""
    with suppress(OSError):
        process = Path(f"/proc/{claim.pid}")
        if SUPERVISOR.encode() in (process / "cmdline").read_bytes() and home.path.samefile(process / "cwd"):
            os.kill(claim.pid, number)


def _with_full_paths(settings: Settings) -> Settings:
    """The background works in the home, since the command's own folder may be deleted."""
    config, store = settings.condor_config, settings.artifacts_url
    return replace(
        settings,
        home=str(settings.whole_home),
        condor_config=_full(config) if config else None,
        artifacts_url=_full(store) if store and "://" not in store else store,
    )


def _environment() -> dict[str, str]:
    """A login's folder for temporary files may be deleted when its user logs out."""
    environment = {name: value for name, value in os.environ.items() if name not in ("TMPDIR", "TEMP", "TMP")}
    for name in environment.keys() & {"CONDOR_CONFIG", "X509_USER_PROXY", "PYTHONPATH", "PATH"}:
        environment[name] = os.pathsep.join(map(_full, environment[name].split(os.pathsep)))
    return environment


def _full(name: str) -> str:
    path = Path(name).expanduser()
    return name if name == "ONLY_ENV" else str(path.absolute())


def _digest(settings: Settings) -> str:
    variables = sorted(item for item in _environment().items() if _CREDENTIALS.fullmatch(item[0]))
    has_tokens = bool(settings.fetched_tokens and settings.fetched_tokens.exists())
    content = msgspec.json.encode([settings, ascii(variables), has_tokens], order="sorted")
    return hashlib.sha256(content).hexdigest()
