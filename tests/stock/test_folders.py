"""What a task means for an ordinary user of an existing pool, and a folder as its storageSite."""

import json

import pytest

from tests.pool.test_existing_pool import OF_THE_PRIVATE_POOL
from tests.support.service import write_task
from tests.support.waiting import eventually

SETTINGS = """
pool = "existing"
[schedds]
look_interval_s = 2
[jobs]
retries = 0
max_raises = 1
[task_defaults]
ads = { JobFlavour = "workday", Note = 'a "b" $ENV(HOME)' }
"""


@pytest.fixture(scope="module")
def pool_config():
    return """
LEAKS = (TARGET.Trouble =?= "leak")
use POLICY : WANT_HOLD_IF(LEAKS, 102, too large)
PERIODIC_EXPR_INTERVAL = 5
"""


@pytest.fixture(scope="module")
def sh(alice):
    """These stories run without the private pool's files, so an import of one would fail."""
    [stack] = alice.home.glob("venv/lib/*/site-packages/worker/stack")
    for name in ("pool.conf", "isolate_job.sh", *(f"{module}.py" for module in OF_THE_PRIVATE_POOL)):
        (stack / name).unlink()
    (alice.home / "settings.toml").write_text(SETTINGS)

    def run(script, **options):
        return alice.sh(f"export TASKWORKER_CONFIG=~/settings.toml; {script}", **options)

    yield run
    run("taskworker down", check=None)


def task(alice, name, script, jobs=1, **sections):
    write_task(alice.home / name, script, jobs, General={"requestName": name}, **sections)
    alice.own(name)
    return f"~/{name}/task.json"


def files_in(folder):
    return {path.name: path.read_text().strip() for path in folder.iterdir() if path.is_file()}


def test_the_example_runs_by_the_pools_rules_into_a_folder(pool, alice, sh):
    run = "cd examples/nanoaod && taskworker run crabConfig.py Site.storageSite=/home/alice/out"
    said = sh(f"{run} JobType.maxMemoryMB=3500 && python plot.py ~/out/nanoaod")
    assert "output file(s) are in /home/alice/out/nanoaod" in said.stderr and "The plot of" in said.stdout
    listed = json.loads(sh("taskworker outputs nanoaod --verify --json").stdout)
    names = {path.name for path in (alice.home / "out/nanoaod").glob("histograms_*")}
    assert listed["complete"] and {one["name"] for one in listed["outputs"]} == names
    ads = json.loads(pool.run("root", "condor_history", "-json", "-constraint", "JobUniverse == 5").stdout)
    ads = [ad for ad in ads if ad["CRAB_ReqName"] == listed["name"]]
    assert [ad["ExitCode"] for ad in ads] == [0] * len(names)
    for ad in ads:
        assert (ad["JobFlavour"], ad["Note"], ad["RequestMemory"]) == ("workday", 'a "b" $ENV(HOME)', 3500)
        assert not {"AccountingGroup", "MaxWallTimeMinsRun", "DESIRED_SITES"} & ad.keys()
    assert f"belongs to {listed['name']}" in sh(run, check=2).stderr


def test_reruns_keep_the_python_of_the_submit_and_store_each_job_once(alice, sh):
    script = """set -e; [ "$1" = 1 -o -e /home/alice/mended ]
        python -c "import mine" > out.txt; echo $CRAB_Retry $SECRET >> out.txt"""
    file = task(
        alice, "again", script, 2, JobType={"outputFiles": ["out.txt"]}, Site={"storageSite": "~/out"}
    )
    sh("taskworker down; python -m venv --without-pip other")
    sh("""echo 'print("mine", end=" ")' > $(echo other/lib/*/site-packages)/mine.py""")
    sh(f"SECRET=s VIRTUAL_ENV=~/other taskworker submit {file} --wait", check=1)
    folder = alice.home / "out/again"
    assert files_in(folder) == {"out_1.txt": "mine 0"}
    sh("taskworker down; SECRET=s taskworker resubmit again --force --jobids 1 --wait", check=1)
    assert files_in(folder) == {"out_1.txt": "mine 1"}
    sh("touch mended; taskworker recover again --wait")
    assert files_in(folder) == {"out_1.txt": "mine 1", "out_2_recover1.txt": "mine 0"}
    sh("taskworker getoutput again_recover --out copy")
    assert files_in(alice.home / "copy") == {"out_2_recover1.txt": "mine 0"}


def test_a_node_says_what_it_does_not_see(alice, sh):
    """A stock node gives each job a /tmp of its own."""
    data = {"splitting": "FileBased", "userInputFiles": ["/tmp/in.root"]}
    reads = task(alice, "reads", "true", JobType={"pluginName": "Analysis"}, Data=data)
    job = {"outputFiles": ["out.txt"]}
    writes = task(
        alice,
        "writes",
        "mkdir -p /tmp/out/writes; date > out.txt",
        JobType=job,
        Site={"storageSite": "/tmp/out"},
    )
    sh(f"touch /tmp/in.root; taskworker submit {reads} {writes}")
    assert "does not see /tmp/in.root" in sh("taskworker status reads --wait", check=1).stdout
    assert (
        "does not see the task's folder /tmp/out/writes"
        in sh("taskworker status writes --wait", check=1).stdout
    )


def test_a_job_with_an_image_asks_for_a_slot_that_can_run_it(pool, alice, sh):
    file = task(alice, "boxed", "true", JobType={"containerImage": "/home/alice/el9.sif"})
    sh(f"taskworker submit {file}")
    query = ("condor_q", "-all", "-json", "-constraint", "WantContainer")
    [ad] = json.loads(eventually(lambda: pool.run("root", *query).stdout.strip()))
    assert ad["ContainerImage"] == "/home/alice/el9.sif" and "el9.sif" not in ad["TransferInput"]
    assert "HasContainer" in ad["Requirements"] and "HasSIF" in ad["Requirements"]
    assert "HasContainer" in sh("taskworker status boxed", check=None).stdout
    sh("taskworker kill boxed --wait")


def test_a_job_that_leaks_memory_fails_in_the_end(pool, alice, sh):
    file = task(alice, "leaks", "sleep 600", Ads={"Trouble": "leak"})
    name = sh(f"taskworker submit {file}").stdout.strip()
    said = sh("taskworker status leaks --wait", check=1)
    assert "50660" in said.stdout and "--maxmemory 500" in said.stdout + said.stderr
    first, raised = pool.nodes(name)
    assert (first["RequestMemory"], raised["RequestMemory"]) == (200, 300)
    eventually(lambda: not pool.queue(f"ClusterId == {raised['ClusterId']}"))
    for ad, days in ((first, 365), (raised, 7)):
        rules = pool.run("root", "condor_history", ad["ClusterId"], "-af:r", "PeriodicRemove").stdout
        assert f"JobStatus == 1 && (time() - EnteredCurrentStatus) > {days * 86400})" in rules


def test_the_other_commands_need_nothing_of_the_private_pool_either(alice, sh):
    file = task(alice, "planned", "true")
    for command in ("--help", "up", f"plan {file}", f"match {file}", "list", "settings", "schedds", "doctor"):
        assert sh(f"taskworker {command}").stdout
