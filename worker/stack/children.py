"""Child processes that cannot outlive us, among them a private Redis.

That Redis listens on loopback with a password, or on a Unix socket in a private folder. It puts every write
on disk before it acknowledges it.
"""

import ctypes
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from redis import Redis, RedisError

from worker.errors import Fail

PR_SET_PDEATHSIG = 1
START_DEADLINE_S = 120

_prctl = ctypes.CDLL(None).prctl


def free_port() -> int:
    """Return a port that the kernel hands to nobody else for a minute, and that a server can ask for."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        listener.accept()[0].close()  # the end that closes first stays in TIME_WAIT
        return int(listener.getsockname()[1])


def write_private(path: Path, text: str) -> None:
    """Replace a file atomically with one that only we can read."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.new")
    partial.touch(0o600)
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def celery_command(*arguments: str) -> list[str]:
    # Celery would import the app with the current folder first on the path, and a user's worker.py
    # or json.py may lie there. Flower's options come first so that the app can set their defaults.
    ours = "flower.options, worker.celery" if arguments[0] == "flower" else "worker.celery"
    launch = f"import {ours}; from celery.__main__ import main; main()"
    return [sys.executable, "-P", "-c", launch, "-A", "worker", *arguments]


def redis_program() -> str:
    """Look beside our Python too, where conda puts it: that environment need not be active."""
    path = os.pathsep.join((*os.get_exec_path(), os.path.dirname(sys.executable)))
    if program := shutil.which("redis-server", path=path) or shutil.which("valkey-server", path=path):
        return program
    raise Fail(
        "redis-server is not installed. Run `apt-get install redis-server`, or without root "
        "`micromamba install -c conda-forge redis-server`, or set redis_url."
    )


class Child:
    """A server process. It has its own session, so that Ctrl-C reaches only us and we stop it in order."""

    lacks = ""
    """Why it is not ready yet, if a subclass can tell."""
    _inherited: Sequence[int] = ()

    def __init__(
        self, name: str, command: Sequence[str], log: Path, environment: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self.log = log
        self._command = command
        self._environment = environment
        self.process = self._spawn()

    def _spawn(self) -> "subprocess.Popen[bytes]":
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            return subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment,
                start_new_session=True,
                pass_fds=self._inherited,
                preexec_fn=lambda: _prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
            )

    def revive(self) -> bool:
        """Start it again if it has died."""
        if self.process.poll() is None:
            return False
        self.process = self._spawn()
        return True

    def wait_until(self, ready: Callable[[], object]) -> None:
        give_up = time.monotonic() + START_DEADLINE_S
        while not ready():
            if self.process.poll() is not None or time.monotonic() > give_up:
                last_lines = "\n".join(self.log.read_text(errors="replace").splitlines()[-5:])
                why = f": {self.lacks}" if self.lacks else ""
                raise Fail(f"{self.name} did not start{why}. The end of {self.log}:\n{last_lines}")
            time.sleep(0.1)

    def ask_to_stop(self) -> None:
        self.process.terminate()

    def stop(self) -> None:
        if self.process.poll() is None:
            self.ask_to_stop()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
        self.kill()

    def kill(self) -> None:
        """End it at once, with all that it has started."""
        pid = self.process.pid
        pid_was_reused = self.process.returncode is not None and Path(f"/proc/{pid}").exists()
        if not pid_was_reused:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        self.process.wait()


class RedisServer(Child):
    def __init__(self, folder: Path, socket_path: Path | None = None, locks: Sequence[int] = ()) -> None:
        """With `socket_path` it has no port. It inherits `locks`, so that they last as long as it does."""
        program, self._inherited = redis_program(), locks
        folder.mkdir(parents=True, exist_ok=True)
        if socket_path:
            access = f"port 0\nunixsocket {socket_path}\nunixsocketperm 600"
            self.url = f"unix://{socket_path}"
        else:
            port, password = free_port(), secrets.token_hex(16)
            access = f"bind 127.0.0.1\nport {port}\nrequirepass {password}"
            self.url = f"redis://:{password}@127.0.0.1:{port}/0"
        write_private(
            folder / "redis.conf",
            f'{access}\nsave ""\nappendonly yes\nappendfsync always\nmaxmemory-policy noeviction\n',
        )
        super().__init__(
            "Redis", [program, str(folder / "redis.conf"), "--dir", str(folder)], folder / "redis.log"
        )

    def answers(self) -> bool:
        try:
            with Redis.from_url(self.url, retry=None) as redis:
                return bool(redis.ping())
        except RedisError:
            return False
