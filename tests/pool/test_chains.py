"""A task, its merge and their reader on a real pool."""

import json
from pathlib import Path

import pytest
import uproot

from tests.support.service import clean_environment, run_cli, write_task

SORT = ["sort", "-o", "{output}", "{inputs}"]
READER = """python3 -c "
import json
open('all.txt', 'w').writelines(open(name).read() for name in json.load(open('job.json'))['files'])"
"""
BY_FILE = {"splitting": "FileBased", "totalUnits": -1}


def chain(service, first=""):
    script = first + 'echo "job $1 try $CRAB_Retry" >out.txt'
    task = service.task(script, 2, JobType={"outputFiles": ["out.txt"]}, Merge={"command": SORT})
    skim = service.submit(task)
    job_type = {"pluginName": "Analysis", "outputFiles": ["all.txt"]}
    return skim, service.submit(service.task(READER, JobType=job_type, Data={**BY_FILE, "inputTask": skim}))


def lines(service, name, out):
    assert service.wait(name)["complete"]
    [file] = json.loads(service.cli("getoutput", name, "--out", out, "--json").stdout)["files"]
    return Path(file).read_text().splitlines()


def test_outputs_that_came_back_through_the_schedd_are_merged_and_read(deploy, tmp_path):
    service = deploy()
    assert lines(service, chain(service)[1], tmp_path / "out") == ["job 1 try 0", "job 2 try 0"]


@pytest.mark.long
def test_a_chain_waits_for_a_failed_task_and_is_mended_after_a_job_has_run_again(deploy, tmp_path):
    service = deploy({"jobs": {"retries": 0}})
    skim, hist = chain(service, '[ "$1.$CRAB_Retry" != 2.0 ] && ')
    waiting = service.until(hist, lambda record: f"{skim}, which is FAILED" in record.note)
    assert waiting.step.parked and not waiting.rounds
    service.cli("resubmit", skim, "--wait")
    assert service.store.require(f"{skim}_merge").status == "COMPLETED"
    assert lines(service, hist, tmp_path / "out") == ["job 1 try 0", "job 2 try 1"]

    service.cli("resubmit", skim, "--force", "--jobids", 1, "--wait", check=1)
    service.until(hist, lambda record: record.status == "FAILED")
    service.cli("resubmit", hist)
    service.cli("resubmit", skim, "--wait")
    assert lines(service, hist, tmp_path / "out") == ["job 1 try 1", "job 2 try 1"]


@pytest.mark.long
def test_run_merges_root_files_in_a_folder_and_a_later_run_reads_them(tmp_path):
    env = clean_environment(TASKWORKER_HOME=tmp_path / "home")
    fill = "import numpy, uproot; uproot.recreate('h.root')['h'] = numpy.histogram([$1], 2, (1, 3))"
    sections = {"General": {"requestName": "skim"}, "JobType": {"outputFiles": ["h.root"]}, "Merge": {}}
    task = write_task(tmp_path / "a", f'python3 -c "{fill}"', 2, Site={"storageSite": "./out"}, **sections)
    said = run_cli("run", task, env=env, cwd=tmp_path)
    assert f"1 output file(s) are in {tmp_path}/a/out/skim_merge" in said.stderr
    assert sorted(path.name for path in tmp_path.glob("a/out/skim/*.root")) == ["h_1.root", "h_2.root"]

    job_type = {"pluginName": "Analysis", "outputFiles": ["copy.root"]}
    data = {**BY_FILE, "inputTask": "skim"}
    task = write_task(tmp_path / "b", "cp task_inputs/* copy.root", JobType=job_type, Data=data)
    run_cli("run", task, "--out", "copies", env=env, cwd=tmp_path)
    assert uproot.open(tmp_path / "copies/copy_1.root")["h"].values().tolist() == [1, 1]
