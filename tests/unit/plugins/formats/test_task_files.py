"""Task files as people write them, and what is said when they are wrong."""

import json
import os
import subprocess
import sys
import tarfile

import pytest
from click.testing import CliRunner

from tests.support.service import EXAMPLES, clean_environment, run_cli, write_task
from worker.cli.main import taskworker
from worker.errors import Refuse, quoted
from worker.model.base import replace
from worker.planning import dry_run, read_task, scratch_artifacts
from worker.reading import convert
from worker.services import Services
from worker.settings import Settings
from worker.store.workers import publish

DIMUON = EXAMPLES / "dimuon/task.toml"


def planned(path, **settings):
    settings = convert(settings, Settings)
    with scratch_artifacts() as (artifacts, _):
        return dry_run(read_task(path, settings, artifacts), settings, artifacts)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"JobType": {"maxMemryMB": 1}}, "Did you mean JobType.maxMemoryMB?"),
        ({"Jobtyp": {}}, "Did you mean JobType?"),
        ({"unitsPerJob": 1}, "Did you mean Data.unitsPerJob?"),
        ({"JobType": {"scriptExe": "gone.py"}}, "JobType.scriptExe names 'gone.py'"),
        ({"JobType": {"scriptExe": None}}, "JobType.scriptExe is missing"),
        ({"JobType": {"inputFiles": ["a\0b"]}}, "JobType.inputFiles names"),
        ({"JobType": {"inputFiles": ["/dev/zero"]}}, "neither a file nor a folder"),
        ({"JobType": {"inputFiles": "one.txt"}}, "JobType.inputFiles: Expected a list, got text"),
        ({"JobType": {"numCores": 0}}, "numCores"),
        ({"JobType": {"numCores": 1.5}}, "JobType.numCores: Expected a whole number"),
        ({"JobType": {"maxJobRuntimeMin": -5}}, "maxJobRuntimeMin"),
        ({"JobType": {"priority": 2**40}}, "priority"),
        ({"JobType": {"maxMemoryMB": 3001}}, "limit of 3000 MB"),
        ({"JobType": {"maxMemoryMB": 5001, "numCores": 2}}, "limit of 5000 MB"),
        ({"JobType": {"pluginName": "Other"}}, "Analysis, PrivateMC"),
        ({"JobType": {"outputFiles": ["../x"]}}, "within the job's folder"),
        ({"Data": {"unitsPerJob": 0}}, "Data.unitsPerJob"),
        ({"Data": {"totalUnits": float("nan")}}, "totalUnits"),
        ({"Data": {"totalUnits": 100_001}}, "100,000"),
        ({"Data": {"totalUnits": 10**15}}, "100,000"),
        ({"Data": {"splitting": "EventsBased"}}, "EventBased"),
        ({"General": {"requestName": "a/../b"}}, "requestName"),
        ({"Ads": {"Nested": {"a": 1}}}, "Ads.Nested"),
        ({"Ads": {"Note": "two\nlines"}}, "Ads.Note is refused"),
        ({"Ads": {"Note": "\ud800"}}, "not valid JSON"),
        ({"Ads": {"Cmd": "/bin/sh"}}, "belongs to HTCondor"),
        ({"Ads": {"a b": 1}}, "Ads.a b is refused"),
        ({"Ads": {"Era": 1, "era": 2}}, "twice"),
        ({"General": {"activity": "x\nqueue"}}, "line break"),
    ],
)
def test_bad_input_is_refused_with_the_field_named(tmp_path, sections, message):
    with pytest.raises(Refuse, match=message.replace("?", r"\?") if message.endswith("?") else message):
        planned(write_task(tmp_path, **sections))


@pytest.mark.parametrize(
    "line",
    [
        *("+A = 1 +", "+A = a b", "+A", '+A = "open', "+A = 1 \\", "+A = 1\nexecutable = /bin/sh", "queue 5"),
        *("+A = 1) || (2", "+A = 1 // x", "+A @=end", "include : /etc/passwd", "include command : id"),
        *("+A = $ENV(HOME)", '+A = "$ENV(HOME)"', '+A = "$(CRAB_PROXY)"', "+A = $$(Memory)", "rank = $Fq(x)"),
        *("getenv = true", "executable = /bin/sh", "transfer_input_files = /etc/passwd", "universe = local"),
        *(
            "request_memory = 99999",
            "+RequestMemory = 99999",
            "+JobUniverse = 7",
        ),
        *('+cmd = "/bin/sh"', 'MY.Iwd = "/"', '+TransferInput = "/etc/passwd"', '+Environment = "A=b"'),
        *(
            '+CRAB_ReqName = "other"',
            '+crab_submittoken = "x"',
            "+DESIRED_SITES = Anywhere",
            '+PreCmd = "x"',
        ),
        *('+x509userproxy = "/tmp/other"', '+UserLog = "/etc/x"', '+A = userHome("root")', '+A = eval("1")'),
        *("request_disk = a lot", "+JobExitCode = 0", "gpus_minimum_runtime = new"),
        "+A = " + "(" * 500 + "1" + ")" * 500,
    ],
)
def test_extra_jdl_that_is_malformed_or_reaches_too_far_is_refused_with_the_line(tmp_path, line):
    with pytest.raises(Refuse) as refusal:
        planned(write_task(tmp_path, Debug={"extraJDL": [line]}))
    assert quoted(line[:200]) in str(refusal.value)


def test_a_site_can_extend_the_allow_lists(tmp_path):
    lines = ["concurrency_limits = frontier", "+WantDocker = false", '+A = formatTime(0, "%Y")']
    allowed = {"commands": ["Concurrency_Limits"], "attributes": ["WantDocker"], "functions": ["formatTime"]}
    assert planned(write_task(tmp_path, Debug={"extraJDL": lines}), extra_jdl=allowed).round.bundle


def test_warnings_name_bare_words_and_limits(tmp_path):
    lines = ["+Length = short", "+Copy = Length", "+Twice = RequestMemory", "+Flag = True", "# a comment", ""]
    task = write_task(
        tmp_path, JobType={"maxMemoryMB": 2501, "maxJobRuntimeMin": 2751}, Debug={"extraJDL": lines}
    )
    context = planned(task)
    bare, memory, runtime = context.record.warnings
    assert "2501 MB on one core" in memory and "lowered from 2751" in runtime
    assert 'write +Length = "short"' in bare
    assert context.request.resources.runtime_min == 2750


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\n\n"),
        lambda text: text.replace("10000", "1e4").replace("500", "500.0"),
        lambda text: text.replace("[JobType]", "[jobtype]").replace("unitsPerJob", "UNITSPERJOB"),
        lambda text: text.replace("EventBased", "eventbased").replace("PrivateMC", "privatemc"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_request(tmp_path, save):
    for name in ("generate.py", "model.json"):
        (tmp_path / name).symlink_to(DIMUON.with_name(name))
    (tmp_path / "task.TOML").write_bytes(save(DIMUON.read_text()).encode())
    requests = (planned(path).request for path in (DIMUON, tmp_path / "task.TOML"))
    clean, saved = (replace(request, name="", sandbox_sources=None) for request in requests)
    assert saved == clean


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.toml", b"[General\n", "not valid TOML.*line 1"),
        ("t.toml", "[General]".encode("utf-16"), "not UTF-8"),
        ("t.json", b'{"Data": {}, "Data": {}}', "given twice"),
        ("t.json", b"[" * 100_000, "limit of 20 levels"),
        ("t.json", b"[]", "Expected a table"),
        ("crab.cfg", b"", "no known format"),
    ],
    ids=range(6),
)
def test_unreadable_files_are_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Refuse, match=message):
        planned(tmp_path / name)


def test_a_refused_task_exits_with_2_and_leaves_nothing(tmp_path, redis_url):
    env = clean_environment(TASKWORKER_HOME=tmp_path / "home", TASKWORKER_REDIS_URL=redis_url)
    redis = Services(Settings(redis_url=redis_url)).redis
    publish(redis, convert({"limits": {"max_sandbox_mb": 1}}, Settings))
    (tmp_path / "large").write_bytes(os.urandom(2 << 20))
    for task, message in (
        (write_task(tmp_path / "a", JobType={"inputFiles": ["../large"]}), "over the limit of 1 MB"),
        (write_task(tmp_path / "b", jobs=100_001), "jobs"),
    ):
        result = run_cli("submit", task, env=env, check=2)
        assert message in result.stderr and result.stderr.count("\n") == 1
    assert redis.keys() == [b"tw:limits"]
    assert not (tmp_path / "home").exists()


def test_the_same_file_submitted_twice_in_a_second_gives_two_tasks(tmp_path, redis_url):
    env = {"TASKWORKER_HOME": str(tmp_path), "TASKWORKER_REDIS_URL": redis_url}
    names = [
        CliRunner().invoke(taskworker, ["submit", str(DIMUON)], env=env).stdout.strip() for _ in range(4)
    ]
    assert sorted(Services(Settings(redis_url=redis_url)).store.names()) == sorted(set(names)) == names

    loaded = "import sys, atexit; atexit.register(lambda: print(sorted(sys.modules))); import worker.__main__"
    command = [sys.executable, "-c", loaded, "status", names[0]]
    output = subprocess.check_output(command, env=clean_environment(**env), text=True)
    assert "Status:   NEW" in output
    assert not any(
        f"'{heavy}'" in output for heavy in ("celery", "kombu", "htcondor2", "classad2", "httpx", "rich")
    )


def test_plan_writes_the_files_that_would_be_sent(tmp_path):
    (tmp_path / "job.sh").touch()
    files = [f"/store/user/test/{number}.root" for number in range(5)]
    data = {"splitting": "FileBased", "unitsPerJob": 2, "totalUnits": -1, "userInputFiles": files}
    task = write_task(
        tmp_path, JobType={"pluginName": "Analysis"}, Data=data, Site={"blacklist": ["T2_US_*"]}
    )
    out = tmp_path / "out"
    result = run_cli(
        "plan", task, "--out", out, "--json", env=clean_environment(TASKWORKER_HOME=tmp_path / "home")
    )

    jobs = json.loads(result.stdout)["jobs"]
    assert [(job["id"], job["files"]) for job in jobs] == [
        ("1", files[:2]),
        ("2", files[2:4]),
        ("3", files[4:]),
    ]
    assert (out / "RunJobs.dag").read_text().count("Job.submit") == 3
    assert "request_memory = 200" in (out / "Job.submit").read_text()
    assert "request_" not in (out / "DAGJob.jdl").read_text()
    with tarfile.open(out / "sandbox.tar.gz") as sandbox:
        assert sandbox.getnames() == ["job.sh"]
