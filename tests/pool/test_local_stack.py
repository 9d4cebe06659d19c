"""`taskworker run` and `up`, as a newcomer uses them."""

import json
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support.service import EXAMPLES, ROOT, clean_environment, run_cli, write_task
from tests.support.waiting import eventually

DIMUON = EXAMPLES / "dimuon/task.toml"


def start(*arguments, home, command=(sys.executable, "-m", "worker"), **options):
    options.setdefault("env", clean_environment(TASKWORKER_HOME=home))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*command, *map(str, arguments)], **pipes, **options)


def assert_leaves_nothing(process, stop):
    family = psutil.Process(process.pid).children(recursive=True)
    assert {"redis-server", "condor_master", "condor_schedd"} <= {
        member.name() for member in family if member.is_running()
    }
    process.send_signal(stop)
    output = process.communicate(timeout=120)[0]

    def survivors():
        found = []
        for member in family:
            with suppress(psutil.NoSuchProcess):
                found += [member] if member.is_running() and member.status() != psutil.STATUS_ZOMBIE else []
        return found

    eventually(lambda: not survivors(), survivors, timeout=30)
    assert "Traceback" not in output
    return output


def test_two_stacks_run_side_by_side_and_ctrl_c_leaves_no_process(tmp_path):
    first, second = tmp_path / "one", tmp_path / "two homes"
    up = start("up", home=first)
    run = start("run", write_task(tmp_path / "task", "sleep 600"), "--out", tmp_path / "out", home=second)
    try:
        eventually((first / "env").exists)
        probe = "import htcondor2 as h; print(len(h.Collector().locateAll(h.DaemonType.Schedd)))"
        script = f'. "{first}/env"; "$0" -c "{probe}"; "$0" -m celery -A worker inspect ping --timeout 5'
        shell = subprocess.run(
            ["sh", "-c", script, sys.executable], env=clean_environment(), capture_output=True, text=True
        )
        assert shell.stdout.startswith("2\n") and "pong" in shell.stdout, shell.stderr
        assert (
            "already running" in run_cli("up", env=clean_environment(TASKWORKER_HOME=first), check=1).stderr
        )

        next(line for line in run.stdout if "1 running" in line)
        assert "killing the task" in assert_leaves_nothing(run, signal.SIGINT)
        (listed,) = json.loads(
            run_cli("list", "--json", env=clean_environment(TASKWORKER_HOME=second)).stdout
        )
        assert listed["status"] == "KILLED" or listed["kill_pending"]

        guest = run_cli(
            "run",
            write_task(tmp_path / "bad", "exit 9"),
            "--out",
            tmp_path / "out",
            "--json",
            env=clean_environment(TASKWORKER_HOME=first),
            check=1,
        )
        assert json.loads(guest.stdout)["jobs"][0]["exit_code"] == 9
        assert_leaves_nothing(up, signal.SIGKILL)
        after = run_cli("submit", DIMUON, env=clean_environment(TASKWORKER_HOME=first), check=1)
        assert "taskworker up" in after.stderr
    finally:
        up.kill()
        run.kill()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_completes_the_example(source, tmp_path):
    """The project is installed outside the checkout. Its libraries are borrowed from this environment."""
    copy, site = tmp_path / "copy", tmp_path / "site"
    tracked = subprocess.check_output(
        ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT
    )
    copy.mkdir()
    packed = subprocess.check_output(
        ["tar", "--null", "--ignore-failed-read", "-T", "-", "-c"], input=tracked, cwd=ROOT
    )
    subprocess.run(["tar", "-x"], input=packed, cwd=copy, check=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy], check=True)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            subprocess.run([*git, *arguments], cwd=copy, check=True)
        package = f"git+file://{copy}"
    subprocess.run([*pip, "install", "--no-deps", "--target", site, package], check=True)

    env = clean_environment(TASKWORKER_HOME=tmp_path / "home", PYTHONPATH=site)
    where = subprocess.check_output(
        [sys.executable, "-c", "import actions; print(actions.__file__)"], env=env, cwd=tmp_path
    )
    assert where.decode().startswith(str(site))
    for name in ("worker.py", "actions.py", "json.py"):  # a user's own files must not be imported
        (tmp_path / name).write_text("raise SystemExit(3)")
    run = start("run", DIMUON, home=None, command=[site / "bin/taskworker"], env=env, cwd=tmp_path)
    output = run.communicate(timeout=280)[0]
    assert run.returncode == 0 and "COMPLETED" in output, output
    parts = [json.loads((tmp_path / f"results/dimuon/mass_{job}.json").read_text()) for job in range(1, 9)]
    assert sum(part["events"] for part in parts) == 80_000
    assert len({tuple(part["counts"]) for part in parts}) == 8
