"""A private HTCondor pool on loopback: collector, negotiator, startd and two schedds, under bubblewrap."""

import os
import secrets
import shlex
import shutil
import signal
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from worker.condor.processes import CallFailed, Helpers
from worker.errors import Fail
from worker.stack.children import Child, free_port
from worker.stack.daemons import system_with_daemons
from worker.stack.node import ROOT, Node
from worker.stack.slots import LOCAL_SITES, slot_config

SCHEDDS = ("crab3@one.test", "crab3@two.test")

_START = "umask 077; condor_token_create -identity pool@local >tokens/pool; umask 022; exec condor_master -f"
# HTCondor refuses jobs from root, so the sandbox shows whoever started it as the user `pool`.
_ETC = {
    "passwd": "root:x:0:0::/root:/bin/sh\npool:x:1000:1000::/pool:/bin/sh\n",
    "group": "root:x:0:\npool:x:1000:\n",
    "hosts": "127.0.0.1 localhost\n",
}
_SYSTEM = ("usr", "bin", "sbin", "lib", "lib64", "etc/alternatives", "etc/ld.so.cache", "etc/ssl/certs")
_BARE_NODE = "--ro-bind / / --tmpfs /tmp"
_AS_IN_A_GLIDEIN = ' --bind "$_CONDOR_SCRATCH_DIR" /srv'


class Pool(Child):
    def __init__(
        self, folder: Path, extra_config: str = "", system: Path | None = None, node: Node | None = None
    ) -> None:
        """Without a `node`, jobs see only the system that the daemons come from."""
        if not shutil.which("bwrap"):
            raise Fail("A local pool needs bubblewrap. Run `apt-get install bubblewrap`, or set collector.")
        self.folder = folder
        self._node = node
        self.collector = f"127.0.0.1:{free_port()}"
        self.client_config = folder / "client_config"
        self._lay_out(extra_config)
        self._helpers = Helpers(str(self.client_config))
        system = system or system_with_daemons()
        self._lay_out_tail(system)
        super().__init__("The HTCondor pool", self._command_line(system), folder / "pool.log")

    def _lay_out(self, extra_config: str) -> None:
        for name in ("log", "spool", "spool2", "execute", "lock", "run", "keys", "tokens", "etc", "bin"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        key = self.folder / "keys/POOL"
        if not key.exists():
            key.touch(0o600)
            key.write_text(secrets.token_hex(32))
        for name, text in _ETC.items():
            (self.folder / "etc" / name).write_text(text)
        ours = files("worker.stack")
        collector = f"COLLECTOR_HOST = {self.collector}\n"
        config = ours.joinpath("pool.conf").read_text() + collector + slot_config() + extra_config
        (self.folder / "condor_config").write_text(config)
        self._lay_out_isolation()
        tokens = self.folder / "tokens"
        # Without a host name, HTCondor's tools would wait for a name server to tell them the machine's.
        self.client_config.write_text(
            f"{collector}NETWORK_INTERFACE = 127.0.0.1\nNETWORK_HOSTNAME = localhost\n"
            "SEC_CLIENT_AUTHENTICATION_METHODS = IDTOKENS\n"
            f"SEC_TOKEN_DIRECTORY = {tokens}\nSEC_TOKEN_SYSTEM_DIRECTORY = {tokens}\n"
            f"DELEGATE_JOB_GSI_CREDENTIALS = false\nBIN = {self.folder / 'bin'}\n"
        )

    def _lay_out_tail(self, system: Path) -> None:
        """Write a condor_tail for the logs of running jobs. It is sandboxed, with the daemons' libraries."""
        command = ["bwrap", "--unshare-user", "--uid", "1000", "--gid", "1000", "--die-with-parent"]
        for name in _SYSTEM:
            command += ["--ro-bind-try", str(system / name), f"/{name}"]
        for name in _ETC:
            command += ["--ro-bind", str(self.folder / "etc" / name), f"/etc/{name}"]
        command += ["--proc", "/proc", "--dev", "/dev", "--ro-bind", *[str(self.folder / "tokens")] * 2]
        command += ["--ro-bind", str(self.client_config), "/etc/condor/condor_config", "--clearenv"]
        script = self.folder / "bin/condor_tail"
        script.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join(command)} /usr/bin/condor_tail "$@"\n'))
        script.chmod(0o755)

    def _lay_out_isolation(self) -> None:
        node, script = self._node, self.folder / "isolate_job.sh"
        options = shlex.join(node.job_arguments()) if node else _BARE_NODE
        if not (node and any(path.is_relative_to("/srv") for path in node.view.mounts)):
            options += _AS_IN_A_GLIDEIN
        template = files("worker.stack").joinpath(script.name).read_text()
        script.write_bytes(os.fsencode(template.replace("@NODE@", options)))
        script.chmod(0o755)
        if node:
            node.lay_out(self.folder / "node")

    def _command_line(self, system: Path) -> list[str]:
        """The pool sees the system's programs, its own folder and the node: nothing of the worker's."""
        command = [
            "bwrap",
            "--unshare-user",
            "--uid",
            "1000",
            "--gid",
            "1000",
            "--unshare-pid",
            "--die-with-parent",
        ]
        for name in _SYSTEM:
            command += ["--ro-bind-try", str(system / name), f"/{name}"]
        if self._node:
            command += self._node.pool_arguments(self.folder / "node")
        for root in ("", ROOT) if self._node else ("",):
            for name in _ETC:
                command += ["--ro-bind", str(self.folder / "etc" / name), f"{root}/etc/{name}"]
        command += ["--ro-bind-try", "/cvmfs", "/cvmfs", "--dir", "/srv"]
        command += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--dir", "/var/tmp"]
        command += ["--bind", str(self.folder), "/pool", "--chdir", "/pool"]
        command += ["--ro-bind", str(self.folder / "condor_config"), "/etc/condor/condor_config"]
        command += ["--clearenv", "--setenv", "PATH", "/usr/bin:/usr/sbin", "--setenv", "HOME", "/pool"]
        return [*command, "sh", "-c", _START]

    def is_complete(self) -> bool:
        """Whether the collector has heard from both schedds and all sites."""
        self.lacks = self._what_it_lacks()
        if not self.lacks:
            self._helpers.stop()
        return not self.lacks

    def _what_it_lacks(self) -> str:
        token = self.folder / "tokens/pool"
        if not (token.exists() and token.stat().st_size):
            return "condor_token_create has written no token"
        try:
            with self._helpers.borrowed() as helper:
                schedds, slots = helper.call("with_collector", (self.collector, _count_ads, ()), 30)
        except CallFailed as error:
            return f"its collector cannot be asked ({error})"
        if schedds >= len(SCHEDDS) and slots >= len(LOCAL_SITES):
            return ""
        return (
            f"its collector has heard from {schedds} of {len(SCHEDDS)} schedds "
            f"and {slots} of {len(LOCAL_SITES)} slots"
        )

    def ask_to_stop(self) -> None:
        """End the sandbox's first process. The kernel ends all others before bubblewrap returns."""
        self._helpers.stop()
        with suppress(FileNotFoundError, ProcessLookupError):
            pid = self.process.pid
            for first in Path(f"/proc/{pid}/task/{pid}/children").read_text().split() or [str(pid)]:
                os.kill(int(first), signal.SIGKILL)


def _count_ads(collector: Any) -> list[int]:
    import htcondor2

    kinds = (htcondor2.AdType.Schedd, htcondor2.AdType.Startd)
    return [len(collector.query(kind, "true", ["Name"])) for kind in kinds]
