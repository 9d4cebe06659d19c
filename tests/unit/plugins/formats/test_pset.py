"""psetName: what is done on the user's machine, in a CMSSW environment."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.cmsenv import cmsenv, write_files
from tests.support.task_files import read, sandbox_of, write_config
from worker.errors import Refuse

pytestmark = pytest.mark.slow

PSET = """
import sys
import FWCore.ParameterSet.Config as cms

option = dict(argument.split("=") for argument in sys.argv[1:])
process = cms.Process("SKIM")
process.source = cms.Source(option.get("source", "PoolSource"))
process.options = cms.PSet(numberOfThreads=cms.untracked.uint32(int(option.get("threads", 0))))
process.TFileService = cms.Service("TFileService", fileName=cms.string("file:plots/histos.root"))
for name in ("skim", "unscheduled", "unused"):
    setattr(process, name, cms.OutputModule("PoolOutputModule", fileName=cms.string(name + ".root")))
process.end, process.other = cms.EndPath(process.skim), cms.EndPath(process.unscheduled)
process.schedule = [process.end]
process.era = option.get("era")
"""
WITH_PSET = "config.JobType.psetName = 'skim_cfg.py'; config.JobType.scriptExe = None\n"
GENERATOR = (
    "config.JobType.pluginName = 'PrivateMC'; config.Data.userInputFiles = None\n"
    "config.Data.splitting = 'EventBased'; config.Data.unitsPerJob = 250; config.Data.totalUnits = 1000\n"
)


@pytest.fixture
def area(tmp_path, monkeypatch):
    variables = cmsenv(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    write_files(tmp_path, {"skim_cfg.py": PSET})
    return Path(variables["CMSSW_BASE"])


def test_the_release_and_the_outputs_are_found(tmp_path, area):
    lines = "config.JobType.outputFiles = ['file:skim.root', 'table.txt']\n"
    lines += "config.Site.storageSite = 'T3_XX_Local'\n"
    request = read(write_config(tmp_path, WITH_PSET + lines))
    payload = request.payload
    assert (payload.release, payload.scram_arch) == ("CMSSW_14_0_7", "el8_amd64_gcc12")
    assert (payload.min_microarch, payload.script, request.output.publish) == ("x86-64-v2", None, True)
    assert (payload.edm_output_files, payload.tfile_output_files) == (("skim.root",), ("histos.root",))
    assert payload.output_files == ("table.txt",)

    manual = "config.JobType.disableAutomaticOutputCollection = True"
    assert read(write_config(tmp_path, WITH_PSET + lines + manual)).payload.all_outputs == (
        "skim.root",
        "table.txt",
    )
    assert "No output is kept" in read(write_config(tmp_path, WITH_PSET + manual)).warnings[0]


def test_the_configuration_is_pickled_with_its_parameters_and_the_area_is_packed(tmp_path, area):
    sent = ["lib/arch/libMine.so", "biglib/b.so", "bin/tool", "cfipython/c.py", "config/SCRAM/hooks/h"]
    sent += ["src/A/B/data/sf.json", "src/A/B/python/data/x.py", "src/A/B/interface/B.h", "external/lib.so"]
    left = [
        "src/A/B/plugins/B.cc",
        "src/A/B/test/big.root",
        "tmp/o.o",
        "src/A/B/data/.git/HEAD",
        "lib/objs-base/o",
    ]
    write_files(area, {name: name for name in sent + left} | {"python/A/__init__.py": "", "venv/cfg": ""})
    (area / "python/A/B").symlink_to("../../src/A/B/python")
    (area / "venv/python3").symlink_to("/cvmfs/nowhere/python3")
    write_files(tmp_path, {"PSet.py": "the user's own"})
    lines = "config.JobType.pyCfgParams = ['era=2024 C']; config.JobType.inputFiles = ['PSet.py']\n"
    lines += "config.JobType.sendExternalFolder = config.JobType.sendVenvFolder = True"
    config = write_config(tmp_path, WITH_PSET + lines)
    files = sandbox_of(config)

    sent += ["python/A/__init__.py", "python/A/B/data/x.py", "venv/cfg", "venv/python3"]
    assert set(files) == {"PSet.py", "PSet.pkl", "PSetDump.py", *(f"{area.name}/{name}" for name in sent)}
    assert files.pop(f"{area.name}/venv/python3") == "/cvmfs/nowhere/python3"
    assert "PSet.py is not sent" in read(config).warnings[0]
    write_files(tmp_path / "job", files)
    command = ["python3", "-c", "from PSet import process; print(process.era)"]
    assert subprocess.check_output(command, cwd=tmp_path / "job", text=True) == "2024 C\n"


def test_a_generator_makes_one_lumi_a_job_and_its_source_says_whether_it_reads_lhe(tmp_path, area):
    for source, generator in (("EmptySource", None), ("LHESource", "lhe")):
        lines = f"config.JobType.pyCfgParams = ['source={source}']"
        request = read(write_config(tmp_path, WITH_PSET + GENERATOR + lines))
        assert (request.payload.generator, request.data.events_per_lumi) == (generator, 250)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("config.JobType.pyCfgParams = ['threads=4']", "numCores is 1, but skim_cfg.py has 4 thread"),
        ("config.JobType.pyCfgParams = ['threads']", r"skim_cfg.py, line 5: ValueError"),
        ("config.JobType.pyCfgParams = ['a=\\0']", "NUL"),
        (GENERATOR, "PoolSource"),
        ("config.JobType.pyCfgParams = ['source=EmptySource']", "EmptySource, which reads no files"),
        ("config.JobType.pyCfgParams = ['source=MyGun']", "MyGun, which reads no files"),
        (
            f"{GENERATOR}config.JobType.pyCfgParams = ['source=E']; config.JobType.generator = 'lhe'",
            "no LHESource",
        ),
        ("config.JobType.psetName = 'empty.py'", "must make a `process`"),
        ("config.JobType.cmsswRelease = 'CMSSW_13_0_0'", "CMSSW_14_0_7 is set up"),
        ("config.JobType.sendVenvFolder = True", "has no venv"),
    ],
)
def test_what_would_make_every_job_fail_is_refused(tmp_path, area, lines, message):
    write_files(tmp_path, {"empty.py": ""})
    with pytest.raises(Refuse, match=message):
        read(write_config(tmp_path, WITH_PSET + lines))


def test_any_source_with_file_names_can_read_the_input(tmp_path, area):
    write_files(tmp_path, {"skim_cfg.py": PSET + "process.source = cms.Source('MyReader', fileNames=[])"})
    assert read(write_config(tmp_path, WITH_PSET)).data.user_files == ("/store/a.root",)


def test_a_symlink_that_leads_in_a_circle_is_named(tmp_path, area):
    (area / "lib").mkdir()
    os.symlink(".", area / "lib/again")
    with pytest.raises(Refuse, match=r"lib/again.*cannot go into the sandbox"):
        read(write_config(tmp_path, WITH_PSET))
