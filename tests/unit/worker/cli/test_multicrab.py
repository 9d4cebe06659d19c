"""Scripts that were written for CRAB's Python API. These are ours, with the habits of public ones."""

import json
import operator
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cmsenv import write_files
from tests.support.service import ROOT, run_cli
from worker.model.crab_modules import LumiList

pytestmark = pytest.mark.slow

SUBMIT = """
import copy, json, sys
from http.client import HTTPException
from multiprocessing import Process, get_context

from CRABAPI.RawCommand import crabCommand
from CRABClient.ClientExceptions import ClientException
from CRABClient.UserUtilities import config, getUsernameFromCRIC
from samples import SAMPLES

config = config()
config.General.workArea = sys.argv[2]
config.JobType.scriptExe = "job.sh"
config.Data.splitting, config.Data.unitsPerJob = "FileBased", 1
config.Data.outputDatasetTag = getUsernameFromCRIC()

def submit(config):
    try:
        result = crabCommand("submit", config=config, dryrun=False)
        print("RESULT", json.dumps(result), flush=True)
    except HTTPException as error:
        print("HTTP", error.headers)
    except ClientException as error:
        print("REFUSED", type(error).__name__, flush=True)

if __name__ == "__main__":
    def nested(config):
        submit(config)

    ways = [(Process, nested), (get_context("spawn").Process, submit), (Process, nested), (Process, nested)]
    for (sample, files), (kind, target) in zip(SAMPLES, ways):
        config.General.requestName, config.Data.userInputFiles = sample, files
        process = kind(target=target, args=(copy.deepcopy(config),))
        process.start()
        process.join()
    config.Data.userInputFiles = ["/store/c.root"]
    with open("written.py", "w") as file:
        print(config, file=file)
    print("RESULT", json.dumps(crabCommand("submit", "written.py", "General.requestName=C")))
"""
SAMPLES = """
SAMPLES = [("A", ["/store/a1.root", "/store/a2.root"]), ("B", {"/store/b.root"}), ("A", ["/x"]), ("none", [])]
"""
LOOK_AFTER = """
import glob, json, pickle
import CRABAPI
from CRABAPI.RawCommand import crabCommand
from CRABClient.ClientExceptions import ConfigurationException, TaskNotFoundException
from CRABClient.ClientUtilities import LOGLEVEL_MUTE
from CRABClient.UserUtilities import setConsoleLogLevel

setConsoleLogLevel(LOGLEVEL_MUTE)
seen = {}
for folder in sorted(glob.glob("area/*/")):
    status = crabCommand("status", dir=folder, long=True, json=True)
    cache = pickle.load(open(folder + ".requestcache", "rb"))
    seen[folder] = {"status": status, "name": cache["RequestName"]}
    failed = [job for state, job in status["jobList"] if state == "failed"]
    if failed:
        seen[folder]["output"] = crabCommand("getoutput", folder, "--jobids=1", checksum="no")
        seen[folder]["report"] = crabCommand("report", dir=folder)
        ids = ",".join(failed)
        seen[folder]["resubmit"] = crabCommand("resubmit", dir=folder, jobids=ids, maxmemory=2400)
    elif status["status"] == "NEW":
        seen[folder]["kill"] = crabCommand("kill", "-d", folder)
seen["tasks"] = crabCommand("tasks")["taskList"]
for expected, command, options in (
    (ConfigurationException, "resubmit", {"dir": "area/crab_B"}),
    (TaskNotFoundException, "status", {"dir": "area/crab_Z"}),
    (CRABAPI.BadArgumentException, "status", {"dir": "area/crab_B", "nonsense": True}),
    (CRABAPI.BadArgumentException, "checkwrite", {}),
):
    try:
        crabCommand(command, **options)
    except expected:
        continue
    raise SystemExit(command + " raised nothing")
print(json.dumps(seen))
"""


def test_scripts_that_call_crab_command_run_unchanged(desk):
    scripts = {"submit.py": SUBMIT, "samples.py": SAMPLES, "look_after.py": LOOK_AFTER, "job.sh": "true"}
    installed = {"crab/CRABClient/__init__.py": "OWN = True", "crab/CRABAPI/__init__.py": ""}
    write_files(desk.folder, scripts | installed)
    env = {**os.environ, "PYTHONPATH": f"{desk.folder / 'crab'}:{ROOT}"}

    lines = run_cli("multicrab", "submit.py", "--area", "area", env=env).stdout.splitlines()
    results = [json.loads(line[7:]) for line in lines if line.startswith("RESULT")]
    assert [result["requestname"] for result in results] == ["crab_A", "crab_B", "crab_C"]
    assert [line for line in lines if "REFUSED" in line] == [
        "REFUSED ConfigException",
        "REFUSED ConfigurationException",
    ]
    a, b, c = (result["uniquerequestname"] for result in results)
    files = [desk.store.request(name).data.user_files for name in (a, b, c)]
    assert files == [("/store/a1.root", "/store/a2.root"), ("/store/b.root",), ("/store/c.root",)]

    desk.play(a, {"events": 7}, {"exit_code": 8001, "message": "it broke"})
    desk.play(b, 0)
    muted = run_cli("multicrab", "look_after.py", env=env)
    seen = json.loads(muted.stdout)
    assert muted.stderr == "" and seen["tasks"] == [[c, "NEW"], [b, "COMPLETED"], [a, "SUBMITTED"]]
    first = seen["area/crab_A/"]
    status = first["status"]
    assert (first["name"], status["status"], status["dbStatus"]) == (a, "FAILED", "SUBMITTED")
    assert status["jobsPerStatus"] == {"finished": 1, "failed": 1}
    assert status["jobs"]["2"]["Error"][:2] == [8001, "it broke"] and first["report"]["numEventsRead"] == 7
    assert list(first["output"]["success"]) == ["out_1.txt"]
    assert (desk.folder / "area/crab_A/results/out_1.txt").read_text() == a
    assert (
        first["resubmit"] == seen["area/crab_C/"]["kill"] == {"status": "SUCCESS", "commandStatus": "SUCCESS"}
    )
    assert desk.store.get(a).resubmits[0].memory_mb == 2400 and desk.store.get(c).kill

    # Anywhere else, an installed client stays what is imported.
    code = "from worker.api import *; import CRABClient; assert CRABClient.OWN"
    subprocess.run([sys.executable, "-c", code], env=env, check=True)


def test_crab_command_can_be_imported_from_the_api(desk):
    name = desk.play(desk.submit("a"), 0)
    code = (
        f"from worker.api import crabCommand; assert crabCommand('status', {name!r})['status'] == 'COMPLETED'"
    )
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True)


def test_a_project_folder_that_names_no_task_changes_only_ones_own(desk):
    bobs = desk.submit("test", user="bob")
    script = "from CRABAPI.RawCommand import crabCommand; crabCommand('kill', dir='crab_test')"
    (desk.folder / "kill.py").write_text(script)
    command = [sys.executable, "-m", "worker", "multicrab", "kill.py"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert "None of your tasks" in ended.stderr and not desk.store.get(bobs).kill


MASKS = """
import json, os, subprocess, sys
if not sys.argv[1:]:
    from FWCore.PythonUtilities.LumiList import LumiList
from CRABClient.LumiList import LumiList as Crabs
from WMCore.DataStructs.LumiList import LumiList as WMCores
from CRABAPI.RawCommand import crabCommand

if sys.argv[1:]:
    print(json.dumps(crabCommand("report", dir="crab_t")), file=open("answer.json", "w"))
else:
    os.chdir("area")
    subprocess.run([sys.executable, __file__, "report"], check=True)
    rest = Crabs("crab_t/results/lumisToProcess.json") - WMCores("crab_t/results/processedLumis.json")
    assert str(rest) == str(LumiList("crab_t/results/notFinishedLumis.json")) == '{"7": [[3, 4]]}'
    import httplib
"""


def test_a_script_that_starts_itself_gets_crabs_report_and_is_told_of_python_2(desk):
    catalog = [
        {"lfn": "/store/a.root", "lumis": {"7": [1, 2, 3]}},
        {"lfn": "/store/b.root", "lumis": {"7": [3, 4, 9]}},
    ]
    write_files(desk.folder, {"c.json": json.dumps(catalog), "masks.py": MASKS, "area/crab_t/x": ""})
    write_files(desk.folder, {"m.json": '{"7": [[1, 4]]}'})
    data = {"catalog": "../c.json", "lumiMask": "../m.json", "splitting": "LumiBased", "unitsPerJob": 2}
    name = desk.submit("t", JobType={"pluginName": "Analysis"}, Data=data | {"totalUnits": -1})
    desk.play(name, {"events": 5}, 3)
    command = [sys.executable, "-m", "worker", "multicrab", "masks.py"]
    said = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": str(ROOT)}
    )
    assert "import httplib" in said.stderr and "The line above is Python 2" in said.stderr, said.stderr
    assert json.loads((desk.folder / "area/answer.json").read_text()) == {
        **{"numFilesProcessed": 1, "numEventsRead": 5, "numEventsWritten": {"EDM": 0, "TFile": 0, "FAKE": 0}},
        **{"inputDatasetLumis": {"7": [[1, 4], [9, 9]]}, "inputDatasetDuplicateLumis": {"7": [[3, 3]]}},
        **{"lumisToProcess": {"7": [[1, 4]]}, "processedLumis": {"7": [[1, 2]]}},
        **{"notProcessedLumis": {"7": [[3, 4]]}, "outputFilesDuplicateLumis": {}},
        **{"outputDatasetsLumis": {}, "outputDatasetsNumEvents": {}, "commandStatus": "SUCCESS"},
    }


PAIRS = st.lists(st.tuples(st.sampled_from([9, 10]), st.integers(1, 8)))


@settings(max_examples=40)
@given(PAIRS, PAIRS)
def test_a_lumi_list_is_a_set_of_lumis(ours, theirs):
    one, other = LumiList(lumis=ours), LumiList(compactList=LumiList(lumis=theirs).getCompactList())
    for combined in (operator.sub, operator.and_, operator.or_):
        assert combined(one, other).getLumis() == sorted(combined({*ours}, {*theirs}))
    assert one.filterLumis(theirs) == [pair for pair in theirs if pair in ours]
    assert one.getDuplicates().getLumis() == sorted({pair for pair in ours if ours.count(pair) > 1})


def test_a_lumi_list_selects_runs_and_is_written_as_cmssw_reads_it():
    lumis = LumiList(runsAndLumis={10: [1, 2, 4], "9": [5]}, runs=[11])
    assert 11 in lumis and (10, 3) not in lumis and len(lumis) == 3
    lumis.selectRuns([9, "10"])
    assert lumis.getCMSSWString() == "9:5,10:1-10:2,10:4"
