"""Which paths a task names, what a sandbox then shows, and what the user is told."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from plugins.settings import CredentialSettings
from tests.support.files import write_files
from tests.support.service import clean_environment, run_cli, write_task
from tests.support.task_files import read_with_paths
from worker.errors import Refuse
from worker.planning import scratch_artifacts
from worker.settings import Settings
from worker.settings.core import CertificateSettings
from worker.stack.daemons import system_with_daemons
from worker.stack.job_view import FEW_MOUNTS, MAX_MOUNTS, view_of
from worker.stack.node import ShownPaths, node_for

HOST_ENVIRONMENT = dict(os.environ)


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    """The user's home is `tmp_path`, and no environment is active."""
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"))
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)


def sandbox(view, *command):
    return ["bwrap", "--unshare-user", *view.arguments(""), *map(str, command)]


def files_seen(view, folder):
    listed = subprocess.check_output(sandbox(view, "find", folder, "!", "-type", "d"), text=True)
    return {os.path.relpath(name, folder) for name in listed.splitlines()}


def found_in(file):
    with scratch_artifacts() as (artifacts, _):
        return set(read_with_paths(file, Settings(), artifacts)[1].found)


def plan(file, **variables):
    return json.loads(run_cli("plan", file, "--json", env=clean_environment(**variables)).stdout)


def analysis(folder, arguments=(), **data):
    data = {"splitting": "FileBased", "unitsPerJob": 99, "totalUnits": -1, **data}
    return write_task(folder, JobType={"pluginName": "Analysis", "scriptArgs": arguments}, Data=data)


def test_the_pools_python_compiles_nothing_of_its_library():
    command = ["bwrap", "--unshare-user", "--ro-bind", system_with_daemons(), "/", "/usr/bin/python3"]
    trace = subprocess.run([*command, "-Ivc", "import json, tarfile, ssl"], capture_output=True, text=True)
    loaded = [line for line in trace.stderr.splitlines() if line.startswith("# code object from")]
    assert loaded and all(line.endswith(".pyc'") for line in loaded)


@pytest.mark.parametrize(
    ("argument", "names"),
    [
        ("@/a", ["a"]),
        ("--in=@/with blank", ["with blank"]),
        ("inputFiles=file:@/a,file://@/b", ["a", "b"]),
        ("path=@/a:@/b", ["a", "b"]),
        ("-I@/a", ["a"]),
        ("files=['@/a', '@/b']", ["a", "b"]),
        ("in=@/[ab]", ["a", "b"]),
        ("@/farm", ["farm", "farm/link"]),
        ("out=@/absent", []),
        ("root://host/@/a", []),
        ("sub@/a", []),
        ("/*/*/*", []),
    ],
)
def test_paths_are_found_in_arguments(argument, names, tmp_path):
    write_files({tmp_path / name: "" for name in ("a", "b", "with blank", "farm/plain")})
    (tmp_path / "farm/link").symlink_to("../a")
    task = write_task(tmp_path / "task", JobType={"scriptArgs": [argument.replace("@", str(tmp_path))]})
    assert found_in(task) == {tmp_path / name for name in names}


def test_paths_are_found_in_a_job_description(tmp_path):
    names = ("program", "data_1", "data_2", "with blank", "stream", "table")
    write_files({tmp_path / name: "" for name in names})
    text = """Executable = "@/program"; InputData = {"@/data_%s", "/vo/lfn"}; Parameters = {1, 2};
        Arguments = "'@/with blank' <@/stream"; ExecutionEnvironment = {"TABLE=@/table"};"""
    (tmp_path / "job.jdl").write_text(text.replace("@", str(tmp_path)))
    assert found_in(tmp_path / "job.jdl") == {tmp_path / name for name in names}


def test_plan_gives_local_files_their_full_names_and_says_how_to_show_them(tmp_path):
    data = tmp_path / "my data"
    entries = [
        {"LFN": "file:my data/a", "parents": ["~/my data/b"]},
        {"lfn": "/store/c", "parents": ["typo"]},
    ]
    write_files({data / "a": "", data / "b": "", tmp_path / "list.json": json.dumps({"files": entries})})
    planned = plan(analysis(tmp_path, catalog="list.json", useParent=True))
    (job,) = planned["jobs"]
    assert set(job["files"]) == {f"file:{data}/a", "/store/c"}
    assert set(job["parents"]) == {f"{data}/b", "typo"}
    missing, unseen = planned["warnings"]
    assert missing.startswith("Jobs will not find typo:")
    assert f"will not see {data}/a, {data}/b." in unseen and f"`taskworker up --show '{data}'`" in unseen


def test_on_a_real_pool_only_this_machines_files_are_named(tmp_path):
    write_files({tmp_path / "here": ""})
    remote = ["/store/a.root", "root://host//store/b.root", "https://host/c.root", "/eos/d.root", "job.sh"]
    task = analysis(tmp_path, ["/usr/bin/env", "/dev/null", "/A/B/NANOAOD"], userInputFiles=[*remote, "here"])
    planned = plan(task, TASKWORKER_COLLECTOR="127.0.0.1:1")
    assert set(planned["jobs"][0]["files"]) == {*remote, "here"}
    (warning,) = planned["warnings"]
    assert f"will not see {tmp_path}/here unless" in warning and "JobType.inputFiles" in warning


def test_a_task_is_shown_its_files_but_never_the_whole_home(tmp_path):
    write_files({tmp_path / name: "" for name in ("named", "diary", "work/x", "disk/real", "disk/beside")})
    (tmp_path / "to_disk").symlink_to("disk")
    (tmp_path / "to_home").symlink_to(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    roundabout = tmp_path / "work/../to_disk/real"
    named = (
        tmp_path / "named",
        roundabout,
        tmp_path / "loop",
        tmp_path / "to_home",
        tmp_path.parent,
        Path("/"),
    )
    view = node_for(ShownPaths(named=named), Settings()).view
    assert files_seen(view, tmp_path) == {"named", "to_disk", "to_home", "disk/real"}
    assert subprocess.call(sandbox(view, "cat", roundabout)) == 0
    assert view.sees(roundabout) and not any(view.sees(tmp_path / name) for name in ("diary", "to_home"))
    (tmp_path / "diary").replace(tmp_path / "named")
    assert not view.sees(tmp_path / "named")


def test_many_files_are_shown_by_their_folders(tmp_path):
    many = [tmp_path / f"data/{number % 150}/{number}" for number in range(600)]
    write_files(dict.fromkeys([*many, tmp_path / "other/one", tmp_path / "other/two"], ""))
    view = view_of([], [*many, tmp_path / "other/one"], set())
    assert len(view.mounts) <= FEW_MOUNTS
    assert all(map(view.sees, many)) and not view.sees(tmp_path / "other/two")

    loose = [tmp_path / str(number) for number in range(MAX_MOUNTS + 1)]
    write_files(dict.fromkeys(loose, ""))
    with pytest.raises(Refuse, match="folder of their own"):
        view_of([], loose, set())


def test_a_shown_home_keeps_its_secrets_even_when_they_are_replaced(tmp_path, monkeypatch):
    secrets = ("state/env", "settings.toml", ".globus/userkey.pem", "tls/key", "proxies/bob.pem", "store/x")
    write_files({tmp_path / name: "" for name in (*secrets, "data/a", "tls/README")})
    monkeypatch.setenv("TASKWORKER_CONFIG", str(tmp_path / "settings.toml"))
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as redis:
        redis.bind("data/redis.sock")
    settings = Settings(
        home="state",
        redis_url=f"unix://{tmp_path}/data/redis.sock?db=1",
        artifacts_url=f"file://{tmp_path}/store",
        tls=CertificateSettings(certificate="tls/key", key="tls/key"),
        credentials=CredentialSettings(proxy_file="~/proxies/{user}.pem"),
    )
    view = node_for(ShownPaths(folders=(tmp_path,)), settings).view
    assert view.sees(tmp_path / "data") and not any(
        view.sees(tmp_path / name) for name in ("state", *secrets)
    )
    command = sandbox(view, "sh", "-c", "echo; read go; find . ! -type d")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        job.stdout.readline()
        for name in ("settings.toml", "proxies/alice.pem", "data/redis.sock"):
            (tmp_path / "new").write_text("")
            (tmp_path / "new").replace(name)
        assert set(job.communicate("\n")[0].split()) == {"./data/a", "./tls/README"}
    for folder in (Path("/"), Path("/tmp"), Path("/proc/self"), tmp_path / "state"):
        with pytest.raises(Refuse, match=f"--show {folder}: jobs"):
            node_for(ShownPaths(folders=(folder,)), settings)


@pytest.mark.slow
def test_an_environment_brings_its_editable_installs_and_no_more(tmp_path, monkeypatch):
    """The environment is made in the project's own folder, from the Python that runs the tests."""
    project = tmp_path / "project"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project], check=True)
    (site,) = project.glob("lib/*/site-packages")
    write_files(
        {tmp_path / name: "" for name in ("project/notes", "one/code/__init__.py", "one/.env", "two/two.py")}
    )
    metadata = "[project]\nname = 'one'\nversion = '1'\n[tool.setuptools]\npackage-dir = {one = 'code'}\n"
    (tmp_path / "one/pyproject.toml").write_text(metadata)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        project / "bin/python",
        "--quiet",
        "install",
        "--editable",
    ]
    subprocess.run([*pip, tmp_path / "one"], env=HOST_ENVIRONMENT, check=True)
    origin = {"url": (tmp_path / "two").as_uri(), "dir_info": {"editable": True}}
    write_files({site / "two-1.dist-info/direct_url.json": json.dumps(origin)})
    monkeypatch.setenv("VIRTUAL_ENV", str(project))

    view = node_for(ShownPaths(), Settings()).view
    assert subprocess.call(sandbox(view, project / "bin/python", "-Ic", "import one, ssl")) == 0
    seen = files_seen(view, tmp_path)
    assert "two/two.py" in seen and not seen & {"project/notes", "one/.env"}

    with pytest.raises(Refuse, match="TASKWORKER_HOME"):
        node_for(ShownPaths(), Settings(home=str(project)))
    (project / "bin/python").unlink()
    (project / "bin/python").write_text("")
    with pytest.raises(Refuse, match="does not run"):
        node_for(ShownPaths(), Settings())


def test_a_conda_base_is_shown_without_its_other_environments_and_settings(tmp_path, monkeypatch):
    """The system's Python is laid out as conda's would be."""
    base, python = tmp_path / "miniforge", Path("/usr/bin/python3").resolve()
    names = ("conda-meta/history", "bin/root", "lib/libCore.so", "fonts/a", "envs/other/x", ".condarc")
    write_files({base / name: "" for name in names})
    shutil.copy(python, base / "bin/python")
    (base / "lib" / python.name).symlink_to(Path("/usr/lib", python.name))
    monkeypatch.setenv("CONDA_PREFIX", str(base))
    node = node_for(ShownPaths(), Settings())
    assert node.python.variables == {"CONDA_PREFIX": str(base)}
    assert files_seen(node.view, base) == {*names[:4], "bin/python", f"lib/{python.name}"}
