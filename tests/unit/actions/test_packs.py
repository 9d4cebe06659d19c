"""A task's real bundle, with HTCondor left out: the wrapper runs a pack, and the POST script judges it."""

import os
import shutil
import signal
import subprocess
import sys
import tarfile
import zipfile
from io import BytesIO
from types import SimpleNamespace

import classad2
import msgspec
import psutil
import pytest

from actions.following.attempts import verdicts_in
from actions.following.collect import Awaited, _batch
from actions.runtime import packs
from actions.runtime.judge import REMOVED, SUBMIT_FAILED, Events, Policy
from actions.runtime.postjob import FAILED, STOP_THE_DAG
from tests.support.cmssw import install_release
from tests.support.old_python import old_python_folder
from tests.support.service import write_task
from tests.support.waiting import eventually
from worker.api import Attempt, Node, Refuse, Resources, Retry
from worker.model.run_time import MOST_PER_SLOT, NO_TIME_LIMIT_MIN
from worker.planning import dry_run, read_task, scratch_artifacts
from worker.reading import convert
from worker.results import logs
from worker.settings import Settings
from worker.sites.profiles import slot_for

pytestmark = pytest.mark.slow


class Spool:
    def __init__(self, folder, script="true", jobs=3, settings=None, files=None, **job_type):
        self.folder, self.slot = folder / "spool", folder / "slot"
        job_type = {"jobsPerSlot": jobs, "inputFiles": list(files or ()), **job_type}
        task = write_task(folder / "task", script, jobs, JobType=job_type)
        for name, text in (files or {}).items():
            (task.parent / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        settings = convert(settings or {}, Settings)
        with scratch_artifacts() as (artifacts, _):
            self.request = read_task(task, settings, artifacts)
            packed = dry_run(self.request, settings, artifacts).round.bundle
            with artifacts.open(packed) as file, tarfile.open(fileobj=file) as tar:
                tar.extractall(self.folder)
            artifacts.get_file(self.request.sandbox, self.folder / "sandbox.tar.gz")
        for name in ("jobs", "killed"):
            (self.folder / name).mkdir()
        self.environment = {"PATH": f"{old_python_folder()}:{os.defpath}", "TMPDIR": str(self.slot)}

    def commands(self):
        return dict(
            line.partition(" = ")[::2] for line in (self.folder / "Pack.submit").read_text().splitlines()
        )

    def start(self):
        self.slot.mkdir()
        for name in ("wrapper.pyz", "task.json", "pack.1.json", "sandbox.tar.gz"):
            shutil.copy(self.folder / name, self.slot)
        command = ["./wrapper.pyz", "1", "0", "0", "pack.1.json", "0"]
        return subprocess.Popen(command, cwd=self.slot, env=self.environment)

    def finish(self, wrapper, ends_with=None):
        """Return the verdicts by job, each with the job's report and the files of its result."""
        status = wrapper.wait(120)
        for name in ("report.1.0.json", "result.1.0.zip"):
            shutil.copy(self.slot / ".crab_wrapper" / name, self.folder / "jobs")
        verdicts = self.post("pack", "1", "2", str(status), "7.0", ends_with=ends_with)
        reports, results = (self.folder / "jobs" / name for name in ("report.1.0.json", "result.1.0.zip"))
        for job_id, line in packs.read_lines(str(reports))[0].items():
            report = reports.read_bytes()[line.report_at :][: line.report_bytes]
            result = zipfile.ZipFile(BytesIO(results.read_bytes()[line.result_at :][: line.result_bytes]))
            verdicts[job_id].report = msgspec.json.decode(report, type=Attempt)
            verdicts[job_id].files = {name: result.read(name).decode() for name in result.namelist()}
        return verdicts

    def post(self, *arguments, ends_with=None):
        done = subprocess.run(
            ["./post.py", *arguments], cwd=self.folder, env=self.environment, capture_output=True
        )
        verdicts = list(verdicts_in((self.folder / "journal.0.jsonl").read_bytes()))
        usual = FAILED * any(one.word != "done" for one in verdicts)
        assert (done.stderr, done.returncode) == (b"", ends_with or usual)
        return {one.id: SimpleNamespace(**vars(one)) for one in verdicts}


def words(verdicts):
    return [one.word for one in verdicts.values()]


SPOILS_ITS_FOLDER = """
{ find . | sort; cat data.txt; echo "$CRAB_Id $1 $TMPDIR $PWD"; grep -o '"id": "[0-9]*"' job.json; } >out.txt
echo changed >data.txt; rm job.sh; touch "$TMPDIR/temporary"; mkdir -p a/b; touch a/b/c; chmod 0 a/b a
setsid sleep 600 </dev/null >/dev/null 2>&1 &
echo "daemon $!"
"""


@pytest.mark.parametrize("is_old", [True, False])
def test_nothing_of_one_job_reaches_the_next(tmp_path, is_old):
    spool = Spool(tmp_path, SPOILS_ITS_FOLDER, files={"data.txt": "as sent\n"}, outputFiles=["out.txt"])
    if not is_old:  # a newer Python starts programs in another way
        spool.environment["PATH"] = f"{os.path.dirname(sys.executable)}:{os.defpath}"
    verdicts, listings = spool.finish(spool.start()), set()
    assert words(verdicts) == ["done"] * 3
    for job_id, one in verdicts.items():
        listing, rest = one.files[f"outputs/out_{job_id}.txt"].split("as sent\n")
        assert rest == f'{job_id} {job_id} {spool.slot}/job {spool.slot}/job\n"id": "{job_id}"\n'
        listings.add(listing.replace("./out.txt\n", ""))
        log = one.files["logs/job_out.txt"]
        assert log.startswith(f"== Job {job_id} of") and log.count("daemon") == 1
        assert not psutil.pid_exists(int(log.partition("daemon ")[2].split()[0]))
    assert len(listings) == 1 and "./job.sh" in listings.pop()


def test_each_job_gets_hard_links_as_the_first_does(tmp_path):
    subprocess.run(
        "echo a > one; ln one two; tar czf links.tgz one two", shell=True, cwd=tmp_path, check=True
    )
    files = {"links.tgz": (tmp_path / "links.tgz").read_bytes()}
    spool = Spool(tmp_path, "echo $1 >> one; [ one -ef two ] && [ $(wc -l < two) = 2 ]", files=files)
    assert spool.start().wait(120) == 0


def test_a_release_is_set_up_once(tmp_path):
    setup = install_release(tmp_path / "cvmfs", "CMSSW_14_0_7", "el9_amd64_gcc12")
    script = 'echo "I am $CRAB_Id with $(ls $CMSSW_BASE/lib)"; rm -r "$CMSSW_BASE/lib"'
    release = {"cmsswRelease": "CMSSW_14_0_7", "scramArch": "el9_amd64_gcc12"}
    spool = Spool(tmp_path, script, settings={"stageout": {"cms_setup": [str(setup)]}}, **release)
    texts = [one.files["logs/job_out.txt"] for one in spool.finish(spool.start()).values()]
    assert ["scramv1 project" in text for text in texts] == [True, False, False]
    assert all(f"I am {number} with libUser.so" in text for number, text in enumerate(texts, 1))


# Neither process of job 3 is above the limit alone.
MISBEHAVES = """
grow() { python3 -c "import time; held = b'x' * ($1 << 20); time.sleep($2)"; }
case $1 in
1) exit 1;; 2) exit 7;; 3) grow 60 600 & (setsid bash -c "$(declare -f grow); grow 60 600" &); wait;;
4) grow 50 0;;
esac
"""


def test_a_job_that_fails_or_outgrows_its_memory_costs_its_neighbours_nothing(tmp_path):
    spool = Spool(tmp_path, MISBEHAVES, jobs=5, maxMemoryMB=100)
    verdicts = spool.finish(spool.start())
    assert words(verdicts) == ["retry", "failed", "failed", "done", "done"]
    assert [one.attempt.exit_code for one in verdicts.values()] == [1, 7, 50660, 0, 0]
    grown, large, small = (verdicts[job_id].report.memory_mb for job_id in "345")
    assert grown > 100 > large > 50 > small
    assert "Exit code 50660. Stopped for memory" in verdicts["3"].files["logs/job_out.txt"]


def test_a_job_that_hangs_is_stopped_with_its_cpu_time(tmp_path):
    settings = {"jobs": {"seconds_per_minute": 2}}
    spool = Spool(tmp_path, "[ $1 = 2 ] || sleep 600", jobs=2, settings=settings, maxJobRuntimeMin=1)
    hung, after = spool.finish(spool.start()).values()
    assert (hung.word, hung.attempt.exit_code, after.word) == ("failed", 50664, "done")
    assert hung.attempt.wall_s >= 2 and hung.attempt.cpu_user_s < 0.5


@pytest.mark.parametrize(("how", "third"), [(signal.SIGTERM, "postponed"), (signal.SIGKILL, "lost")])
def test_a_slot_that_is_stopped_keeps_its_finished_jobs_and_shows_each_log_until_then(tmp_path, how, third):
    spool = Spool(tmp_path, 'echo "I am $1 as $$"; [ $1 = 1 ] || exec sleep 600')
    wrapper, results = spool.start(), spool.slot / ".crab_wrapper/result.1.0.zip"

    def log_of(job_id):
        node = Node(asked=Resources(per_slot=3), condor_id="7.0")
        job = SimpleNamespace(id=job_id, node=node, round=SimpleNamespace(schedd="one"))
        peeking = SimpleNamespace(condor=SimpleNamespace(peek=lambda *_: results.read_bytes()))
        try:
            return logs._running_log(peeking, None, job).decode()
        except (Retry, FileNotFoundError) as error:
            return str(error)

    eventually(lambda: "I am 2" in log_of("2"))
    assert "I am 1" in log_of("1") and "it has not begun, and its slot is at job 2" in log_of("3")
    program = psutil.Process(int(log_of("2").partition("I am 2 as ")[2].split()[0]))
    wrapper.send_signal(how)
    verdicts = spool.finish(wrapper)
    if how == signal.SIGKILL:
        program.kill()
    assert words(verdicts) == ["done", "lost", third]
    assert [one.in_doubt for one in verdicts.values()] == [False, *[how == signal.SIGKILL] * 2]


def test_a_pack_stops_when_its_results_are_too_large_and_its_round_when_too_many_fail(tmp_path):
    spool = Spool(tmp_path, "exit 7", settings={"jobs": {"failed_node_limit": 0}})
    description = spool.folder / "pack.1.json"
    description.write_text(description.read_text().replace('"results_mb":1000', '"results_mb":0'))
    assert words(spool.finish(spool.start(), ends_with=STOP_THE_DAG)) == ["failed", "postponed", "postponed"]


def test_collection_fetches_a_packs_file_once():
    def awaited(job_id, pack, mb):
        return Awaited(job_id, Attempt(retry=0, exit_code=0, pack=pack, awaited={"result": mb << 20}))

    waiting = [awaited("1", "1", 1), awaited("2", "1", 300), awaited("3", None, 9), awaited("4", "4", 2)]
    assert [item.id for item in _batch(waiting, 0)] == ["4", "3"]
    assert [item.id for item in _batch(waiting[:2], 2)] == ["1", "2"]


LINES = '1 0 10 5 {"exit_code": 0}\n2 50669 20 5 {"exit_code": 50669}\n'
LIMIT = "Removed for disk. [crab code=50662 retry=0 site= memory=1 wall=2 disk=3]"
BY_A_POOL, BY_A_PERSON = "Job was aborted.\n\tToo long", "Job was aborted.\n\tvia condor_rm (by user a)"


@pytest.mark.parametrize(
    ("status", "facts", "reports", "verdicts"),
    [
        (REMOVED, {"removal": LIMIT}, LINES + "{}\n", "done lost postponed"),
        (REMOVED, {"removal": BY_A_POOL}, LINES + "{}\n", "done lost postponed"),
        (REMOVED, {"removal": BY_A_PERSON}, LINES + "{}\n", "done failed failed"),
        (REMOVED, {"removal": packs.KILLED_BY_USER}, LINES + "{}\n", "done postponed postponed"),
        (REMOVED, {"removal": LIMIT, "hold_code": 34}, LINES, "done lost lost?"),
        (REMOVED, {"removal": LIMIT, "hold_code": 12}, LINES + "{}\n", "lost? lost? lost?"),
        (REMOVED, {"removal": LIMIT, "restarted": True}, LINES + "{}\n", "lost? lost? lost?"),
        (REMOVED, {"removal": LIMIT, "started": False}, "", "lost lost lost"),
        (SUBMIT_FAILED, {"refusal": "No.", "started": False}, "", "refused refused refused"),
        (None, {}, "", "failed? failed? failed?"),  # it may still run, so no new round may follow
        (0, {}, "", "done done done"),  # collection finds that their files are lost
        (1, {}, "{}\n", "lost lost lost"),  # or a wrapper that starts no job would be sent them for ever
        (1, {}, "1 0 10 5 {}\n2 0 12 5 {}\n3 0 20 5 {}\n{}\n", "done lost? lost?"),
        (1, {}, '1 8 0 5 {"exit_code": 0}\n2 8 9 5 [\n9 0 20 5 {}\n3 0 30 5 {', "retry retry lost?"),
        (1, {}, f"1 0 {10**30} 5 {{}}\n", "lost? lost? lost?"),
        (1, {}, "\xff\0\n\n", "lost? lost? lost?"),
    ],
)
def test_jobs_without_an_end_are_judged_by_that_of_their_slot(tmp_path, status, facts, reports, verdicts):
    """A question mark stands for a job that may have stored outputs."""
    events = Events("7.0", status)
    vars(events).update({"started": True, **facts})
    (tmp_path / "reports").write_text(reports)
    judged = packs.judge_pack(events, ["1", "2", "3"], str(tmp_path / "reports"), Policy(may_retry=True))
    assert " ".join(one.verdict + "?" * one.in_doubt for one in judged) == verdicts


def test_a_slot_asks_for_all_its_jobs_and_is_never_started_twice(tmp_path):
    spool = Spool(tmp_path, jobs=7, jobsPerSlot=3, maxJobRuntimeMin=10, maxMemoryMB=2000, maxDiskMB=50)
    assert (spool.folder / "packs.txt").read_text() == "1 2 3 \n4 5 6 \n7 \n"
    assert (spool.folder / "RunJobs.dag").read_text().count("JOB Job") == 3
    commands = spool.commands()
    asked = [int(commands[name]) for name in ("MY.MaxWallTimeMinsRun", "request_memory", "request_disk")]
    assert asked == [33, 2200, 1100 << 10] and int(commands["max_transfer_output_mb"]) > 1500

    def holds(command, **ad):
        text = commands[command].replace("$(requirements)", "true")
        return classad2.ExprTree(text).eval(classad2.ClassAd({"RequestMemory": 2200, **ad}))

    assert holds("requirements", NumJobStarts=0) and not holds("requirements", NumJobStarts=1)
    assert holds("periodic_remove", JobStatus=1, NumJobStarts=1)
    assert not holds("periodic_remove", JobStatus=2, NumJobStarts=1, MemoryUsage=2600)
    assert words(spool.post("killed-pack", "7")) == ["postponed"]


def test_a_slot_stays_within_what_the_pool_allows():
    def slot(jobs=50, settings=Settings(), **asked):  # noqa: B008
        found = slot_for(Resources(per_slot=25, **asked), jobs, settings)
        return found.per_slot, found.runtime_min, found.memory_mb

    assert slot(runtime_min=10, memory_mb=2400) == (25, 275, 2500)
    assert slot(runtime_min=10, jobs=2) == (2, 22, 2200)
    assert slot(runtime_min=900) == (3, 2703, 2200)
    assert slot(runtime_min=2000) == slot(runtime_min=2000, jobs=1) == (1, 2000, 2000)
    unlimited = convert({"limits": {"max_runtime_min": NO_TIME_LIMIT_MIN}}, Settings)
    assert slot(settings=unlimited, runtime_min=NO_TIME_LIMIT_MIN) == (25, NO_TIME_LIMIT_MIN, 2200)
    assert MOST_PER_SLOT == packs.MOST_JOBS


def test_the_key_is_checked_and_shares_the_usual_run_time(tmp_path):
    for value, said in ((0, "is 0; it must be from 1 to 100"), (101, "is 101"), (2.5, ""), ("many", "")):
        with pytest.raises(Refuse, match=f"jobsPerSlot.*{said}"):
            Spool(tmp_path, jobsPerSlot=value)
    usual = Spool(tmp_path / "usual", jobsPerSlot=25).request
    assert usual.resources.runtime_min == 49 and "each job may run for 49 min" in usual.warnings[0]
    [warning] = Spool(tmp_path / "long", jobsPerSlot=25, maxJobRuntimeMin=900).request.warnings
    assert "enough for 3 job(s) of 900 min. With a maxJobRuntimeMin of 109, all would fit" in warning
