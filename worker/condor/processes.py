"""Long-lived helper processes. One that misses a call's deadline is killed and replaced."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

START_DEADLINE_S = 60
SIDE_BY_SIDE = 4
"""How many calls one caller makes in parallel. Each needs a helper."""
IDLE_S = 60
"""A spare helper that has been idle this long is stopped, to free its memory."""
_TOKENS_VARIABLE = "_CONDOR_SEC_TOKEN_DIRECTORY"


class CallFailed(Exception):
    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class Helper:
    def __init__(self, condor_config: str | None, tokens: Path | None = None) -> None:
        """If the folder `tokens` exists, it takes the place of the configured SEC_TOKEN_DIRECTORY."""
        environment = {**os.environ, "_CONDOR_DELEGATE_FULL_JOB_GSI_CREDENTIALS": "true"}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # it must find the functions that we send it
        if condor_config:
            environment["CONDOR_CONFIG"] = condor_config
        if tokens and tokens.exists():
            environment = {k: v for k, v in environment.items() if k.upper() != _TOKENS_VARIABLE}
            environment[_TOKENS_VARIABLE] = str(tokens)
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "worker.condor.helper", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
            )
        self._connection = Connection(ours.detach())
        self._ready = False
        self.idle_since = 0.0

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, name: str, arguments: tuple[Any, ...], deadline_s: float) -> Any:
        try:
            # A slow start on a busy host is not the schedd's fault, so it has a deadline of its own.
            self._ready = self._ready or bool(self._receive(START_DEADLINE_S))
            self._connection.send((name, arguments, deadline_s))
            # Nor is the time that the helper takes to import a function among the arguments.
            self._receive(START_DEADLINE_S)
            succeeded, result = self._receive(deadline_s)
        except (EOFError, OSError):
            self.stop()
            raise CallFailed(f"the HTCondor bindings died (status {self._process.returncode})") from None
        except BaseException:
            self.stop()
            raise
        if not succeeded:
            raise CallFailed(result)
        return result

    def _receive(self, deadline_s: float) -> Any:
        if not self._connection.poll(deadline_s):
            raise CallFailed(f"no answer within {deadline_s:g} s", timed_out=True)
        return self._connection.recv()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


class Helpers:
    """Lends a helper to one thread at a time."""

    def __init__(self, condor_config: str | None, tokens: Path | None = None) -> None:
        self._condor_config = condor_config
        self._tokens = tokens
        self._by_process: dict[int, tuple[threading.Lock, list[Helper]]] = {}

    @contextmanager
    def _idle(self) -> Iterator[list[Helper]]:
        """Lend the idle helpers, longest idle first. A forked process must not use its parent's."""
        lock, idle = self._by_process.setdefault(os.getpid(), (threading.Lock(), []))
        with lock:
            yield idle

    @contextmanager
    def borrowed(self) -> Iterator[Helper]:
        with self._idle() as idle:
            while len(idle) > 1 and idle[0].idle_since < time.monotonic() - IDLE_S:
                idle.pop(0).stop()
            helper = idle.pop() if idle else None
        if helper and not helper.alive:
            helper.stop()
            helper = None
        helper = helper or Helper(self._condor_config, self._tokens)
        try:
            yield helper
        finally:
            if helper.alive:
                with self._idle() as idle:
                    helper.idle_since = time.monotonic()
                    idle.append(helper)

    def side_by_side(self, call: Callable[[str], T], subjects: Sequence[str]) -> list[T]:
        """Return when all the calls have ended, also if one of them raises."""
        with ThreadPoolExecutor(SIDE_BY_SIDE - 1) as threads:
            others = [threads.submit(copy_context().run, call, subject) for subject in subjects[1:]]
            return [*map(call, subjects[:1]), *(other.result() for other in others)]

    def stop(self) -> None:
        with self._idle() as idle:
            while idle:
                idle.pop().stop()
