"""A pool from start-htcondor, as its administrator sees it."""

import os
import re
import subprocess
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.pool import PoolView
from tests.support.waiting import eventually
from worker.condor.processes import Helpers
from worker.stack.children import Child

SCRIPT = Path(__file__).with_name("start-htcondor")
SCHEDD = "localhost"
QUICKER = "NUM_CPUS = 16\nNEGOTIATOR_INTERVAL = 5\nNEGOTIATOR_CYCLE_DELAY = 2\n"
"""All that the stories change, so that jobs start soon. docs/schedds.md quotes it."""
SETTINGS = {
    "sites": {"local_pool": False},
    "schedds": {"weights": {SCHEDD: 1}, "look_interval_s": 2, "collector_refresh_s": 10},
    "extra_jdl": {"dag_attributes": []},
}
"""For a Service, in place of those that suit only the private pool."""
_DAEMONS = ("-schedd", "-startd", "-negotiator", "-collector")


class StockPool(PoolView, Child):
    """It ends with this process. SUITE or INSTALLED in the environment says which HTCondor it runs."""

    schedds = (SCHEDD,)
    spools = "var/spool/condor"

    def __init__(self, folder, extra_config=""):
        self.folder = folder
        self._script("lay-out")
        self._config_file("20-quick").write_text(QUICKER + extra_config)
        super().__init__("The stock pool", [str(SCRIPT), str(folder), "foreground"], folder / "boot.log")
        self.wait_until(lambda: self.root and self.root.samefile(folder / "root"))
        self._script("start")
        self.collector = f"127.0.0.1:{(folder / 'port').read_text().strip()}"
        self.client_config = folder / "condor_config"
        self._view = Helpers(str(self.client_config_for("condor")))
        version = re.search(r"\d+\.\d+\.\d+", self.run("root", "condor_version").stdout)[0]
        self.version = tuple(map(int, version.split(".")))

    def _script(self, *arguments):
        result = subprocess.run([SCRIPT, self.folder, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    def _config_file(self, name):
        return self.folder / "root/etc/condor/config.d" / name

    @property
    def root(self):
        """The top folder of the pool's machine, with its mounts. Do not resolve paths below it."""
        with suppress(FileNotFoundError, ValueError):
            return Path(f"/proc/{int((self.folder / 'pid').read_text())}/root")
        return None

    def command(self, user, *command):
        """Return the command line that runs `command` on the pool's machine, in the user's home."""
        return [str(word) for word in (SCRIPT, self.folder, "as", user, *command)]

    def run(self, user, *command, check=0, input=None, timeout=280):
        """`check` is the exit status that the command must have, or None for any."""
        result = subprocess.run(
            self.command(user, *command), input=input or "", capture_output=True, text=True, timeout=timeout
        )
        assert check is None or result.returncode == check, result.stdout + result.stderr
        return result

    def client_config_for(self, name):
        """Return a condor_config for another machine, which has only a token for `name`@localhost."""
        tokens = self.folder / f"tokens-{name}"
        tokens.mkdir(0o700, exist_ok=True)
        (tokens / "token").touch(0o600)
        token = self.run("root", "condor_token_create", "-identity", f"{name}@localhost").stdout
        (tokens / "token").write_text(token)
        config = self.folder / f"condor_config-{name}"
        config.write_text(self.client_config.read_text().replace(str(self.folder / "tokens.d"), str(tokens)))
        return config

    @contextmanager
    def configured(self, text):
        """Add configuration for a while. It must be such as a reconfig puts into effect."""
        file = self._config_file(f"50-{uuid.uuid4().hex}")
        file.write_text(f"{text}\n")
        try:
            self._reconfigure()
            yield
        finally:
            file.unlink()
            self._reconfigure()

    def _reconfigure(self):
        mark = uuid.uuid4().hex
        self._config_file("99-mark").write_text(f"TEST_MARK = {mark}\n")
        self.run("root", "condor_reconfig")

        def has_read(daemon):
            return mark in self.run("root", "condor_config_val", daemon, "TEST_MARK", check=None).stdout

        eventually(lambda: all(map(has_read, _DAEMONS)), "the daemons to read their configuration")

    def processes_of(self, user):
        """Return all of a user's processes on the pool's machine, also those that `run` has left behind."""
        uid = (self.root / "home" / user).stat().st_uid
        namespace, found = os.readlink(self.root.with_name("ns") / "pid"), []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_here = (
                    process.uids().real == uid and os.readlink(f"/proc/{process.pid}/ns/pid") == namespace
                )
                found += [process] if is_here and process.status() != psutil.STATUS_ZOMBIE else []
        return found

    def ask_to_stop(self):
        """End the namespace's first process. The kernel ends all others before unshare returns."""
        self._view.stop()
        for first in psutil.Process(self.process.pid).children():
            first.kill()
