"""One ordinary user on a pool that was there before: docs/existing-pool.md, from the recipe to the plot."""

import fcntl
import hashlib
import json
import os
import pty
import re
import shutil
import subprocess
import sys
import termios
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest
import uproot

from tests.pool.test_local_stack import counted_event_by_event
from tests.stock.user import User
from tests.support.gate import Gate
from tests.support.old_python import CACHE, from_conda_forge
from tests.support.service import ROOT, write_task
from tests.support.waiting import eventually
from tests.support.webhook import webhook_server

PAGE = (ROOT / "docs/existing-pool.md").read_text()
RECIPE = re.search(r"```sh\n(micromamba create .*?)```", PAGE, re.S)[1]
CREATE, ACTIVATE, INSTALL = RECIPE.splitlines()
ENVIRONMENT = ACTIVATE.rpartition("~/")[2]
STATE = ".local/state/taskworker/existing-pool"
QUICK = "TASKWORKER_SCHEDDS__LOOK_INTERVAL_S=2 taskworker --pool existing"
_HOOK = 'eval "$(micromamba shell hook --shell bash)"'


class CondaUser(User):
    """Has followed the recipe. The pool's machine reaches no package index, so it is handed the files."""

    variables = "LANG=C.UTF-8"

    def command(self, script):
        script = f"{_HOOK} && {ACTIVATE} && {script}"
        return self._pool.command(self.name, "env", self.variables, "bash", "-c", script)

    def sh(self, script, check=0):
        result = subprocess.run(self.command(script), capture_output=True, text=True, input="", timeout=280)
        assert "Traceback" not in result.stderr, result.stderr
        assert check in (None, result.returncode), result.stdout + result.stderr
        return result

    def _install(self, wheel):
        """The libraries take long to install, so an environment that has them is kept in the cache."""
        programs = from_conda_forge("micromamba", "2")
        shutil.copy(programs / "micromamba", self._pool.root / "usr/local/bin")
        libraries = (ROOT / "pyproject.toml").read_text().partition("scripts]")[0]
        kept = CACHE / f"stock-conda-{hashlib.sha256((RECIPE + libraries).encode()).hexdigest()[:12]}"
        install = f"cd wheels && PIP_NO_INDEX=1 PIP_FIND_LINKS=. {INSTALL} --quiet"
        if kept.exists():
            subprocess.run(["cp", "-a", kept, self.home / ENVIRONMENT], check=True)
            self.sh(f"{install} --force-reinstall --no-deps")
            return
        fetching = os.environ | {"HOME": str(self.home), "MAMBA_ROOT_PREFIX": str(self.home / "mamba")}
        subprocess.run(f"{programs}/{CREATE} --download-only --quiet", shell=True, env=fetching, check=True)
        shutil.rmtree(self.home / ENVIRONMENT, ignore_errors=True)
        python = re.search(r"python=([\d.]+)", CREATE)[1]
        options = [
            "--python-version",
            python,
            "--only-binary",
            ":all:",
            "-c",
            ROOT / "config/constraints.txt",
        ]
        download = [sys.executable, "-m", "pip", "-q", "download", *options, "-d", wheel.parent]
        subprocess.run([*download, f"{wheel}[example]"], check=True)
        self.own("")
        self._pool.run(self.name, "bash", "-c", f"MAMBA_ROOT_PREFIX=~/mamba {CREATE} --offline", timeout=900)
        self.sh(install)
        shutil.rmtree(self.home / "mamba")
        shutil.rmtree(partial := CACHE / "stock-conda-partial", ignore_errors=True)
        subprocess.run(["cp", "-a", self.home / ENVIRONMENT, partial], check=True)
        partial.rename(kept)

    def background(self, word=""):
        """The processes that are neither HTCondor's nor a job's, and have this in their command line."""
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                is_ours = not any(p.name().startswith("condor_") for p in (process, *process.parents()))
                found += [process] if is_ours and word in " ".join(process.cmdline()) else []
        return found

    def task(self, name, script):
        write_task(self.home / name, script, General={"requestName": name})
        self.own(name)
        return f"{name}/task.json"


@pytest.fixture(scope="module")
def installed(pool):
    user = CondaUser(pool, "alice")
    yield user
    shutil.rmtree(user.home / ENVIRONMENT)  # pytest keeps the folders of its last runs


@pytest.fixture
def alice(installed):
    yield installed
    installed.sh("taskworker down")
    eventually(lambda: not installed.background(), timeout=20)


@pytest.fixture
def without_fs(pool, alice):
    """As at daemons that lack the fix of FS: only the machine's condor_token_fetch can log in by it."""
    tool = pool.root / "usr/local/bin/condor_token_fetch"
    alice.variables = "_condor_SEC_CLIENT_AUTHENTICATION_METHODS=IDTOKENS"
    tool.write_text('#!/bin/sh\n_condor_SEC_CLIENT_AUTHENTICATION_METHODS=FS exec /usr/bin/${0##*/} "$@"\n')
    tool.chmod(0o755)
    shutil.rmtree(alice.home / STATE / "tokens", ignore_errors=True)
    yield tool
    del alice.variables
    tool.unlink()


def kill(processes):
    assert processes
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def on_a_terminal(user, script):
    """Return the process, and the terminal's other end. Closing that hangs up."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        user.command(script),
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.close(theirs)
    return process, open(ours, "r+b", buffering=0)


def submitted_on(terminal):
    seen = b""
    while not (found := re.search(rb"come back with `taskworker status (\S+) --wait`", seen)):
        seen += terminal.read(1000)
    return found[1].decode()


def successes(pool, name):
    nodes = pool.nodes(name)
    assert all(node["Owner"] == "alice" and node["NumJobStarts"] <= 1 for node in nodes)
    return Counter(str(node["CRAB_Id"]) for node in nodes if node.get("ExitCode") == 0)


def assert_plotted(pool, alice, name, out):
    alice.sh(f"cd examples/nanoaod && taskworker getoutput {name} --out {out} && python plot.py {out}")
    folder = alice.home / "examples/nanoaod"
    steps, masses = counted_event_by_event(folder)
    with uproot.open(folder / out / "merged.root") as merged:
        assert list(merged["cutflow"].values()) == [steps["certified"], steps["triggered"], masses.total()]
    assert (folder / out / "mass.svg").exists()
    ended = pool.history(f'CRAB_ReqName =?= "{name}" && CRAB_DAGType =?= "Job"', ["CRAB_Id", "ExitCode"])
    assert sorted((str(ad["CRAB_Id"]), ad["ExitCode"]) for ad in ended) == [(job, 0) for job in "1234"]
    assert successes(pool, name).total() == 4


def test_the_uproot_example_runs_to_its_plot_and_then_nothing_stays(pool, alice):
    assert not alice.sh("type -P bwrap mmdebstrap", check=1).stdout
    name = alice.sh("cd examples/nanoaod && taskworker submit --pool existing crabConfig.py").stdout.strip()
    assert len(pool.dags(name)) == 1
    memory = {process: process.memory_full_info().pss >> 20 for process in alice.background()}
    print(f"{len(memory)} processes, {sum(memory.values())} MB:", sorted(memory.values()))
    assert sum(memory.values()) < 350
    assert "COMPLETED" in alice.sh("taskworker status nanoaod --wait").stdout
    assert_plotted(pool, alice, name, "results/straight")
    eventually(lambda: not alice.background(), "them to stop by themselves")
    assert "No check failed" in alice.sh("taskworker doctor").stdout


def test_it_survives_a_closed_terminal_and_the_end_of_all_background_processes(pool, alice):
    with pool.configured('START = TARGET.CRAB_Id =!= "3" && TARGET.CRAB_Id =!= "4"'):
        command = "cd examples/nanoaod && taskworker --pool existing run crabConfig.py"
        run, terminal = on_a_terminal(alice, command)
        with terminal:
            name = submitted_on(terminal)
            os.set_blocking(terminal.fileno(), False)
            eventually(lambda: (terminal.read(100_000), len(successes(pool, name)) == 2)[1])
        run.wait(60)
        eventually(lambda: not alice.background("crabConfig.py"))
        assert alice.background("redis-server")
        kill(alice.background())
        assert successes(pool, name).keys() == {"1", "2"}
    eventually(lambda: not pool.live(name))
    assert not alice.background()
    assert json.loads(alice.sh(f"taskworker status {name} --json").stdout)["status"] == "COMPLETED"
    assert_plotted(pool, alice, name, "results/interrupted")


def test_ctrl_c_kills_the_task(pool, alice):
    gate = Gate(pool)
    run, terminal = on_a_terminal(alice, f"{QUICK} run {alice.task('stop', gate.wait)}")
    with terminal:
        name = submitted_on(terminal)
        gate.reached()
        terminal.write(b"\x03")
        eventually(lambda: not pool.live(name))
    run.wait(60)
    assert "KILLED" in alice.sh("taskworker status stop --wait", check=1).stdout


def test_the_background_processes_stay_until_a_listener_has_got_its_events(alice):
    def ended():
        """The listener also gets any event of an earlier task that was still queued at `down`."""
        return [event for event in server.events() if (event["kind"], event["task"]) == ("task_ended", name)]

    with webhook_server() as server:
        server.status = 503
        hook = f"TASKWORKER_WEBHOOK__URL={server.url} TASKWORKER_HOOKS__RETRY_S=5"
        name = alice.sh(f"{hook} {QUICK} submit {alice.task('heard', 'true')}").stdout.strip()
        eventually(lambda: len(ended()) > 5, "more tries than fit in the time that they usually stay")
        assert alice.background("celery")
        server.status = 204
        server.posts.clear()
        eventually(lambda: not alice.background(), "them to stop by themselves")
        assert [event["status"] for event in ended()] == ["COMPLETED"]


def test_if_no_token_can_be_fetched_the_advice_helps(alice, without_fs):
    without_fs.chmod(0o644)
    submit = f"taskworker submit --pool existing {alice.task('advised', 'true')}"
    refusal = alice.sh(submit, check=1).stderr
    advice = re.search("type `(condor_token_fetch .*?)`", refusal)[1]
    alice.sh(f"_condor_SEC_CLIENT_AUTHENTICATION_METHODS=FS {advice}")
    assert "not at a schedd" not in alice.sh(submit).stderr
    alice.sh("rm -r .condor/tokens.d")


def test_bob_reaches_nothing_and_a_waiting_status_outlasts_kills_and_its_token(pool, alice, without_fs):
    gate, tokens = Gate(pool), alice.home / STATE / "tokens"
    with pool.configured("SEC_ISSUED_TOKEN_EXPIRATION = 30"):
        name = alice.sh(f"{QUICK} submit {alice.task('long', gate.wait)}").stdout.strip()
        submitted, fetched = time.time(), {file.read_text() for file in tokens.glob("*")}
        gate.reached()
        assert_private(pool, alice, fetched)

        [dag] = pool.dags(name)
        marks = "".join(
            f'+{key} = "{dag[key]}"\n' for key in ("CRAB_ReqName", "CRAB_DAGType", "CRAB_SubmitToken")
        )
        pool.run("bob", "condor_submit", input=f"executable = /bin/true\nhold = true\n{marks}queue\n")

        elsewhere = f"hostname login2 && runuser -u alice -- /home/alice/{ENVIRONMENT}/bin/taskworker list"
        refusal = pool.run("root", "unshare", "--uts", "sh", "-c", elsewhere, check=1).stderr
        assert "a second one would damage its files" in refusal and "down --force" in refusal

        waiting = subprocess.Popen(alice.command(f"{QUICK} status long --wait"), stdout=subprocess.PIPE)
        for word in ("redis-server", "celery", "worker.stack.supervisor"):
            eventually((alice.home / STATE / "caught-up").exists)
            before = set(alice.background("worker.housekeeping"))
            kill(alice.background(word))
            eventually(lambda before=before: set(alice.background("worker.housekeeping")) - before)
        eventually(lambda: time.time() > submitted + 35)
        gate.open()
        assert b"COMPLETED" in waiting.communicate(timeout=200)[0] and waiting.returncode == 0
    assert len(fetched) == 1 and not fetched & {f.read_text() for f in tokens.glob("*")}
    assert [ad["JobStatus"] for ad in pool.queue('Owner == "bob"', ["JobStatus"])] == [5]
    assert len(pool.nodes(name)) == 1


def assert_private(pool, alice, tokens):
    alice.sh(f"chmod 755 . .local .local/state {STATE}/..")
    [redis] = alice.background("redis-server")
    assert f"/home/alice/{ENVIRONMENT}/" in redis.exe()
    ports = [
        c for p in alice.background() for c in p.net_connections("inet") if c.status == psutil.CONN_LISTEN
    ]
    assert ports == [] and not any(alice.background(token.strip()) for token in tokens)
    folder = json.loads((alice.home / STATE / "claim.json").read_text())["body"]["folder"]
    for command in (
        ["redis-cli", "-s", f"{folder}/redis.sock", "ping"],
        ["ls", f"/home/alice/{STATE}"],
        ["cat", f"/home/alice/{STATE}/claim.json"],
    ):
        assert "Permission denied" in pool.run("bob", *command, check=None).stderr
