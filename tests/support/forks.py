"""Starts `python -m MODULE` as a fork of a process that has done the imports, which take most of its time.

A fork is a real process with its own environment, folder, output and exit status. A command that needs
another interpreter, by its PYTHONPATH or its locale, is started in the ordinary way. So is every command
outside `allowed`, and thus in the benchmarks and in `make chaos`.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path

from worker.stack.children import Child

_servers = []


def _for_the_interpreter(environment):
    prefixes = ("PYTHON", "LC_", "LANG", "TZ", "LD_")
    return {name: value for name, value in environment.items() if name.startswith(prefixes)}


class _Server:
    def __init__(self, environment):
        self._environment = environment
        self._process = self._requests = None

    def can_run(self, command, environment):
        is_alike = _for_the_interpreter(environment) == _for_the_interpreter(self._environment)
        return is_alike and list(command[:2]) == [sys.executable, "-m"]

    def connect(self):
        if not self._process:
            self._requests, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-P", "-m", "tests.support.fork_server", str(theirs.fileno())]
                self._process = subprocess.Popen(
                    command, env=self._environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
                )
        ours, theirs = Pipe()
        with theirs:
            socket.send_fds(self._requests, [b"."], [theirs.fileno()])
        return ours

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._requests.close()


@contextmanager
def allowed(environment):
    _servers.append(_Server(environment))
    try:
        yield
    finally:
        _servers.pop().stop()


class _Fork:
    """As much of Popen as the tests use."""

    def __init__(self, command, environment, folder, out, err):
        self.args, self.returncode = command, None
        self._connection = _servers[-1].connect()
        self.pid = self._connection.recv()
        variables = {name: os.fspath(value) for name, value in environment.items()}
        self._connection.send((list(command[2:]), variables, os.path.abspath(folder or "."), out, err))

    def wait(self, timeout=None):
        if self.returncode is None:
            if not self._connection.poll(timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._connection:
                self.returncode = self._connection.recv()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _can_fork(command, environment):
    return bool(_servers) and _servers[-1].can_run(command, environment)


class ForkedChild(Child):
    def _spawn(self):
        if not _can_fork(self._command, self._environment):
            return super()._spawn()
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.log.touch()
        return _Fork(self._command, self._environment, None, self.log, self.log)


def run(command, *, env, cwd, timeout):
    """Like `subprocess.run`, with the output captured as text."""
    if not _can_fork(command, env):
        return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=timeout)
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        process = _Fork(command, env, cwd, out, err)
        try:
            return subprocess.CompletedProcess(
                command, process.wait(timeout), out.read_text(), err.read_text()
            )
        finally:
            process.kill()
