"""Prepares upstream, and starts the checks in a sandbox whose only network device is loopback.

Upstream has CERN's host names built in, so there they mean 127.0.0.1. All processes end with the sandbox.
"""

import argparse
import os
import socket
import sys
import tempfile
from pathlib import Path

from tests.conformance import upstream
from worker.stack.daemons import system_with_daemons

PROJECT = Path(__file__).parents[2]
AT_CERN = ("cmsweb", "cmsweb-testbed", "myproxy", "s3", "cms-cric", "cmssdt")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.conformance")
    parser.add_argument("--upstream", type=Path, help="a folder with CRABServer, CRABClient and WMCore")
    parser.add_argument(
        "stories", nargs="*", help="migration, or functions of tests/conformance/stories.py; all by default"
    )
    options = parser.parse_args()
    if os.geteuid():
        sys.exit("This needs root, for the sandbox and its port 443.")
    checkouts = upstream.checkouts(options.upstream)
    upstream.install()
    system_with_daemons()
    work = Path(tempfile.mkdtemp(prefix="conformance-"))
    work.chmod(0o755)
    command = [*_sandbox(work, checkouts), sys.executable, "-um", "tests.conformance.run", checkouts]
    os.execvp(command[0], [*command, *options.stories])


def _sandbox(work: Path, checkouts: Path) -> list:
    for name in ("cvmfs", "home"):
        (work / name).mkdir()
    hosts = ["localhost", socket.gethostname(), "tw.example.test", *(f"{name}.cern.ch" for name in AT_CERN)]
    (work / "hosts").write_text(f"127.0.0.1 {' '.join(hosts)}\n")
    # crabserver sends clients to /scheddmon only for a schedd with a name at CERN.
    pool_config = PROJECT / "worker/stack/pool.conf"
    (work / "pool.conf").write_text(pool_config.read_text().replace("@one.test", "@vocms0199.cern.ch"))
    system = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/opt", "/sys", "/var"]
    readable = [*system, sys.base_prefix, Path(sys.prefix).resolve(), PROJECT, checkouts]
    environment = {
        "PATH": "/usr/bin:/usr/sbin",
        "HOME": work / "home",
        "XDG_CACHE_HOME": upstream.CACHE.parent,
        "LANG": "C.UTF-8",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONPATH": PROJECT,
    }
    return [
        *("unshare", "--pid", "--fork", "--kill-child", "--mount-proc"),
        *("bwrap", "--unshare-net", "--die-with-parent", "--bind", "/proc", "/proc", "--dev", "/dev"),
        *("--tmpfs", "/tmp"),
        *(word for path in readable for word in ("--ro-bind-try", path, path)),
        *("--bind", upstream.CACHE, upstream.CACHE, "--bind", work, work, "--bind", work / "cvmfs", "/cvmfs"),
        *("--ro-bind", work / "hosts", "/etc/hosts", "--ro-bind", "/dev/null", "/etc/resolv.conf"),
        *("--ro-bind", work / "pool.conf", pool_config),
        *("--chdir", work, "--clearenv"),
        *(word for pair in environment.items() for word in ("--setenv", *pair)),
    ]


if __name__ == "__main__":
    main()
