"""What a task means for an ordinary user of an existing pool, and a folder as its storageSite."""

import json

import pytest

from tests.support.service import write_task
from tests.support.waiting import eventually

SETTINGS = """
pool = "existing"
[schedds]
look_interval_s = 2
[jobs]
retries = 0
[task_defaults]
ads = { JobFlavour = "workday", Note = 'a "b" $ENV(HOME)' }
"""


@pytest.fixture(scope="module")
def sh(alice):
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
