"""`taskworker run` and `up`, as a newcomer uses them."""

import json
import math
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from xml.etree import ElementTree

import psutil
import pytest
import uproot

from tests.support.files import write_files
from tests.support.service import EXAMPLES, ROOT, clean_environment, run_cli, write_task
from tests.support.waiting import eventually

DIMUON = EXAMPLES / "dimuon/task.toml"
NONE_ACTIVE = {"VIRTUAL_ENV": "", "CONDA_PREFIX": ""}


def start(*arguments, home, command=(sys.executable, "-m", "worker"), **options):
    options.setdefault("env", clean_environment(TASKWORKER_HOME=home))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*command, *map(str, arguments)], **pipes, **options)


def assert_leaves_nothing(process, stop):
    family = psutil.Process(process.pid).children(recursive=True)
    names = set()
    for member in family:
        with suppress(psutil.NoSuchProcess):
            names.add(member.name())
    assert {"redis-server", "condor_master", "condor_schedd"} <= names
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


@pytest.mark.long
def test_two_stacks_run_side_by_side_and_ctrl_c_leaves_no_process(tmp_path):
    first, second = tmp_path / "one", tmp_path / "two homes"
    for name in ("shown", "other"):
        (tmp_path / name).mkdir()
    stale = clean_environment(TASKWORKER_HOME=first, BROKER_URL=f"redis+socket://{tmp_path}/gone")
    up = start("up", "--show", "shown", home=None, env=stale, cwd=tmp_path)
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

        # A task cannot add to what a running stack shows, and is told so.
        shown, other = tmp_path / "shown/late.txt", tmp_path / "other/secret.txt"
        shown.write_text("9")
        other.write_text("")
        reading = {"scriptArgs": [str(shown), str(other)]}
        guest = run_cli(
            "run",
            write_task(tmp_path / "bad", 'test -e "$3" || exit "$(cat "$2")"', JobType=reading),
            "--out",
            tmp_path / "out",
            "--json",
            env=clean_environment(TASKWORKER_HOME=first),
            check=1,
        )
        assert json.loads(guest.stdout)["jobs"][0]["exit_code"] == 9
        warning = f"Jobs will not see {other}. Stop the stack, and start it with `taskworker up --show "
        assert f"{warning}{other.parent}`" in guest.stderr.partition("Submitted")[0]
        sent = run_cli("submit", tmp_path / "bad/task.json", env=clean_environment(TASKWORKER_HOME=first))
        assert warning in sent.stderr
        assert_leaves_nothing(up, signal.SIGKILL)
        after = run_cli("submit", DIMUON, env=clean_environment(TASKWORKER_HOME=first), check=1)
        assert "taskworker up" in after.stderr
    finally:
        up.kill()
        run.kill()


def installed(source, tmp_path):
    """Install the project outside the checkout. Its libraries are borrowed from this environment.

    Return a function that runs a task file to COMPLETED with it.
    """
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

    env = clean_environment(TASKWORKER_HOME=tmp_path / "home", PYTHONPATH=site, **NONE_ACTIVE)
    where = subprocess.check_output(
        [sys.executable, "-c", "import actions; print(actions.__file__)"], env=env, cwd=tmp_path
    )
    assert where.decode().startswith(str(site))

    def complete(file, cwd):
        run = start("run", file, home=None, command=[site / "bin/taskworker"], env=env, cwd=cwd)
        try:
            output = run.communicate(timeout=280)[0]
        finally:
            run.kill()
        assert run.returncode == 0 and "COMPLETED" in output and "will not" not in output, output
        return output

    return complete


@pytest.mark.long
def test_a_copy_installed_from_git_completes_the_first_example(tmp_path):
    complete = installed("git", tmp_path)
    for name in ("worker.py", "actions.py", "json.py"):  # a user's own files must not be imported
        (tmp_path / name).write_text("raise SystemExit(3)")
    complete(DIMUON, tmp_path)
    parts = [json.loads((tmp_path / f"results/dimuon/mass_{job}.json").read_text()) for job in range(1, 9)]
    assert sum(part["events"] for part in parts) == 80_000
    assert len({tuple(part["counts"]) for part in parts}) == 8


@pytest.mark.long
def test_a_wheel_runs_the_uproot_example_from_its_crab_configuration(tmp_path):
    folder = tmp_path / "nanoaod"
    complete = installed("wheel", tmp_path)
    shutil.copytree(tmp_path / "copy/config/examples/nanoaod", folder)
    output = complete("crabConfig.py", folder)
    assert "T2_CH_CERN, T2_DE_* have no effect" in output
    assert "The data is whole: the outputs hold 55 lumi(s)" in output.splitlines()[-1]
    subprocess.run([sys.executable, "plot.py"], cwd=folder, check=True)

    results = folder / "results/nanoaod"
    assert len(list(results.glob("histograms_*.root"))) == 4
    steps, masses = counted_event_by_event(folder)
    assert steps["certified"] == 56 * 300 < steps["all"]  # 55 lumis, of which one is in two files
    with uproot.open(results / "merged.root") as merged:
        assert list(merged["cutflow"].values()) == [steps["certified"], steps["triggered"], masses.total()]
        assert list(merged["mass"].values()) == [masses[gev] for gev in range(60, 120)]
    assert masses.most_common(1)[0][0] in (90, 91)
    outline = ElementTree.parse(results / "mass.svg").find("{*}path").get("d")
    assert outline.count("H") == 60


def counted_event_by_event(folder):
    """The example's analysis with no jobs and no arrays, and with the mass from four-vectors."""
    mask = json.loads((folder / "certified.json").read_text())
    steps, masses = Counter(), Counter()
    for path in folder.glob("data/*.root"):
        with uproot.open(path) as file:
            events = file["Events"].arrays().to_list()
        for event in events:
            steps["all"] += 1
            if not any(a <= event["luminosityBlock"] <= b for a, b in mask.get(str(event["run"]), ())):
                continue
            steps["certified"] += 1
            steps["triggered"] += event["HLT_IsoMu24"]
            muons = zip(*(event[f"Muon_{x}"] for x in ("pt", "eta", "phi", "charge", "tightId")), strict=True)
            good = [
                (pt, eta, phi, q) for pt, eta, phi, q, tight in muons if tight and pt > 20 and abs(eta) < 2.4
            ]
            if event["HLT_IsoMu24"] and sorted(muon[3] for muon in good) == [-1, 1]:
                vectors = [
                    (pt * math.cosh(eta), pt * math.cos(phi), pt * math.sin(phi), pt * math.sinh(eta))
                    for pt, eta, phi, _ in good
                ]
                energy, *momentum = map(sum, zip(*vectors, strict=True))
                masses[int(math.sqrt(energy**2 - math.hypot(*momentum) ** 2))] += 1
    return steps, masses


LOOK_AROUND = """#!/usr/bin/env python
import glob, json, os, subprocess, sys
import edited, installed

def read(name):
    try:
        return open(name.removeprefix("file:")).read()
    except OSError:
        return None

def writes(name):
    return subprocess.run(["touch", name]).returncode == 0

job, asked = json.load(open("job.json")), json.load(open("asked.json"))
through_daemons = glob.glob("/proc/*/root/pool/keys/POOL") + glob.glob("/proc/*/root" + asked["read"][0])
json.dump({
    "inputs": [read(name) for name in job["files"]],
    "argument": read(sys.argv[2].partition("=")[2]),
    "prefixes": [sys.prefix, subprocess.getoutput("python3 -c 'import sys; print(sys.prefix)'")],
    "wrapper": read(f"/proc/{os.getppid()}/cmdline").split(chr(0))[0],
    "read": [name for name in asked["read"] + through_daemons if read(name) is not None],
    "written": [name for name in asked["write"] if writes(name)],
    "listed": [sorted(os.listdir(name)) for name in asked["list"]],
    "srv": os.path.samefile("/srv", os.environ["_CONDOR_SCRATCH_DIR"]),
}, open("seen.json", "w"))
"""


def test_jobs_read_the_users_files_and_packages_and_nothing_of_the_service(tmp_path):
    """The environment is built on the system's Python, and the shown folder holds the service."""
    project, disk, venv = tmp_path / "my project", tmp_path / "disk", tmp_path / "venv"
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", venv], check=True)
    (site,) = venv.glob("lib/*/site-packages")
    inputs = [str(disk / "a.txt"), f"file:{disk}/b.txt", "data/link.txt", "file:../disk/d.txt", "sent.txt"]
    home, settings, proxy = project / "state", project / "settings.toml", project / "keys/proxy"
    unseen = [settings, proxy, home / "stack.json", home / "redis/redis.conf", home / "pool/keys/POOL"]
    unseen += [disk / "private.txt", tmp_path / "library/.env", "/pool/keys/POOL"]
    asked = {
        "read": unseen,
        "write": [
            disk / "a.txt",
            disk / "new",
            project / "new",
            project / "data/new",
            site / "new",
            "/tmp/own",
        ],
        "list": [home, project / "keys", "/pool"],
    }
    write_files(
        {disk / f"{name}.txt": name for name in ("a", "b", "c", "d", "weights", "private")}
        | {site / "installed.py": "", site / "edited.pth": str(tmp_path / "library/src")}
        | {tmp_path / "library/src/edited.py": "", tmp_path / "library/.env": "", proxy: ""}
        | {project / "look.py": LOOK_AROUND, project / "sent.txt": "sent", project / "data/README": ""}
        | {project / "asked.json": json.dumps(asked, default=str), settings: 'contact = "me"'}
    )
    (project / "data/link.txt").symlink_to("../../disk/c.txt")
    task = write_task(
        project,
        JobType={
            "pluginName": "Analysis",
            "scriptExe": "look.py",
            "scriptArgs": [f"weights={disk}/weights.txt", f"settings={settings}"],
            "inputFiles": ["asked.json", "sent.txt"],
            "outputFiles": ["seen.json"],
        },
        Data={"splitting": "FileBased", "unitsPerJob": 5, "totalUnits": 5, "userInputFiles": inputs},
    )
    env = clean_environment(
        TASKWORKER_HOME=home, TASKWORKER_CONFIG=settings, VIRTUAL_ENV=venv, X509_USER_PROXY=proxy
    )
    run = run_cli("run", task, "--show", project, "--out", tmp_path / "out", env=env)

    seen = json.loads((tmp_path / "out/seen_1.json").read_text())
    assert sorted(seen.pop("inputs")) == ["a", "b", "c", "d", "sent"]
    assert seen == {
        "argument": "weights",
        "prefixes": [str(venv)] * 2,
        "wrapper": "/usr/bin/python3",
        "read": [],
        "written": ["/tmp/own"],
        "listed": [[], [], ["execute"]],
        "srv": True,
    }
    (warning,) = (line for line in run.stderr.splitlines() if "will not" in line)
    assert f"Jobs will not see {settings}, since" in warning


def test_jobs_of_run_write_to_their_tasks_folder_and_to_nothing_beside_it(tmp_path):
    base, env = tmp_path / "my outputs", clean_environment(TASKWORKER_HOME=tmp_path / "home")
    write_files({base / "other/out_1.txt": "another task's"})
    script = f'echo mine > "{base}/other/out_1.txt"; touch "{base}/new"; echo mine > out.txt'
    sections = {"General": {"requestName": "skim"}, "JobType": {"outputFiles": ["out.txt"]}}
    task = write_task(tmp_path / "task", script, Site={"storageSite": "../my outputs"}, **sections)
    said = run_cli("run", task, env=env, cwd=tmp_path).stderr
    assert f"1 output file(s) are in {base}/skim," in said and "Warning" not in said
    stored = {str(path.relative_to(base)): path.read_text() for path in base.glob("*/out*")}
    assert stored == {"skim/out_1.txt": "mine\n", "other/out_1.txt": "another task's"}
    assert not (base / "new").exists() and not (tmp_path / "results/skim/out_1.txt").exists()


@pytest.mark.long
def test_up_after_a_reboot_shows_the_jobs_of_unfinished_tasks_what_they_saw_before(tmp_path):
    home, data, gate = tmp_path / "home", tmp_path / "data/events.txt", tmp_path / "shown/gate"
    for folder in (data.parent, gate.parent):
        folder.mkdir()
    data.write_text("the events")
    task = write_task(
        tmp_path / "task",
        f"test -d {gate.parent} && until test -e {gate}; do sleep 0.2; done && cp {data} copy.txt",
        JobType={"pluginName": "Analysis", "outputFiles": ["copy.txt"]},
        Data={"splitting": "FileBased", "userInputFiles": [str(data)]},
    )
    env = clean_environment(TASKWORKER_HOME=home)
    first = start("run", task, "--show", gate.parent, home=home)
    try:
        next(line for line in first.stdout if "Submitted" in line)
        assert_leaves_nothing(first, signal.SIGKILL)
    finally:
        first.kill()
    gate.touch()
    up = start("up", home=home)
    try:
        next(line for line in up.stdout if f"Jobs still see {gate.parent}" in line)
        next(line for line in up.stdout if "Ready" in line)

        def ended():
            (listed,) = json.loads(run_cli("list", "--json", env=env).stdout)
            return listed["status"] in ("COMPLETED", "FAILED") and listed

        run_cli("getoutput", eventually(ended)["name"], "--out", tmp_path / "out", env=env)
        assert [path.read_text() for path in (tmp_path / "out").rglob("copy_1.txt")] == ["the events"]
    finally:
        up.terminate()
        up.communicate(timeout=120)
