"""crabConfig.py as physicists write it, and CRAB's keys in every format."""

import json
import os
import tomllib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest

from plugins.formats.crab.schema import RENAMED, CrabFile
from tests.support.cmsenv import write_files
from tests.support.service import ROOT, clean_environment, run_cli, write_task
from tests.support.task_files import HEAD, read, sandbox_of, write_config
from tests.support.wrapper import tar_of
from worker.errors import Refuse
from worker.model.base import replace
from worker.reading import fields_of

CLIENTS_KEYS = {
    "General": "requestName activity transferOutputs transferLogs failureLimit workArea instance restHost "
    "dbInstance",
    "JobType": "pluginName externalPluginFile generator outputFiles maxJobRuntimeMin numCores maxMemoryMB "
    "priority allowUndistributedCMSSW scriptExe scriptArgs eventsPerLumi psetName sendVenvFolder "
    "sendExternalFolder pyCfgParams disableAutomaticOutputCollection copyCatTaskname copyCatInstance "
    "copyCatWorkdir inputFiles sendPythonFolder",
    "Data": "inputDataset outputPrimaryDataset allowNonValidInputDataset userInputFiles inputDBS useParent "
    "secondaryInputDataset ignoreLocality splitting unitsPerJob totalUnits outLFNDirBase publication "
    "publishDBS outputDatasetTag partialDataset inputBlocks lumiMask runRange lumisPerFile",
    "Site": "storageSite whitelist blacklist requireAccelerator acceleratorParams ignoreGlobalBlacklist",
    "User": "voRole voGroup",
    "Debug": "oneEventMode scheddName extraJDL collector",
}
BLOCK = "0123abcd-0123-4567-89ab-0123456789ab"
DATASET = "/Muon/Run2024A-v1/NANOAOD"
ON_DATASET = f"config.Data.userInputFiles = None; config.Data.inputDataset = {DATASET!r}\n"


def test_every_key_of_the_client_is_known():
    ours = {section: set(fields_of(kind)) for section, kind in fields_of(CrabFile).items()}
    for section, keys in CLIENTS_KEYS.items():
        assert set(keys.split()) <= ours[section]
    assert all(new in ours[old.partition(".")[0]] for old, new in RENAMED.items())


def test_a_configuration_with_the_usual_habits_plans_and_matches_without_cmssw(tmp_path):
    text = """
import os
from CRABClient.UserUtilities import config, getUsernameFromCRIC
from samples import FILES

config = config()
print("Preparing", os.environ["ERA"])
config.General.requestName = "skim_" + os.environ["ERA"]
config.General.workArea = "projects"
config.section_("JobType")
config.JobType.psetName = "skim_cfg.py"
config.JobType.pyCfgParams = ["isMC=False"]
config.JobType.allowUndistributedCMSSW = True
config.JobType.sendPythonFolder = True
config.Data.userInputFiles = FILES + open("more.txt").readlines()
config.Data.splitting = "FileBased"
config.Data.unitsPerJob = 2
config.Data.totalUnits = -1
config.Data.outLFNDirBase = "/store/user/%s/skims" % getUsernameFromCRIC()
config.Data.publication = False

if __name__ == "__main__":
    raise SystemExit("crab submit does not run this block")
"""
    files = {"samples.py": "FILES = ['/store/a.root', '/store/b.root']", "more.txt": "/store/c.root\r\n\r\n"}
    write_files(tmp_path / "task", {"crabConfig.py": text, "skim_cfg.py": "", **files})
    env = clean_environment(TASKWORKER_HOME=tmp_path / "home", ERA="2024C")
    for folder, path in ((tmp_path / "task", "crabConfig.py"), (tmp_path, "task/crabConfig.py")):
        result = run_cli("plan", path, "--json", env=env, cwd=folder)
        plan = json.loads(result.stdout)
        assert plan["name"].endswith("_crab_skim_2024C") and "Preparing 2024C" in result.stderr
        assert [job["files"] for job in plan["jobs"]] == [
            ["/store/a.root", "/store/b.root"],
            ["/store/c.root"],
        ]
        assert len(plan["warnings"]) == 1 and "no CMSSW" in plan["warnings"][0]
    assert "5 of 5 sites fit" in run_cli("match", path, env=env, cwd=tmp_path).stdout
    for command in ("submit", "run"):
        assert "Run `cmsenv`" in run_cli(command, path, env=env, cwd=tmp_path, check=2).stderr
    assert sorted(os.listdir(tmp_path)) == ["task"]
    assert not (tmp_path / "task/__pycache__").exists()


@pytest.mark.parametrize(
    ("lines", "value_of", "wanted"),
    [
        ("config.Data.unitsPerJob = '3'", lambda r: r.data.units_per_job, 3),
        ("config.Data.unitsPerJob = 6 / 2", lambda r: r.data.units_per_job, 3),
        ("config.Data.totalUnits = -1", lambda r: r.data.total_units, 0),
        ("config.Data.totalUnits = 0", lambda r: r.data.total_units, 0),
        ("config.Data.totalUnits = '0.5'", lambda r: r.data.total_units, 0.5),
        ("config.General.transferLogs = 1", lambda r: r.output.save_logs, True),
        ("config.General.transferLogs = 'True'", lambda r: r.output.save_logs, True),
        ("config.General.transferOutputs = 0", lambda r: r.output.transfer_outputs, False),
        ("config.General.requestName = 2018", lambda r: r.name.partition("_crab_")[2], "2018"),
        ("config.General.requestName = ''", lambda r: r.name.partition("_crab_")[2], "crabConfig"),
        ("config.JobType.maxMemoryMB = None", lambda r: r.resources.memory_mb, 2000),
        ("config.Data.lumiMask = config.Data.runRange = ''", lambda r: r.data.lumi_mask, None),
        ("config.Data.runRange = 5", lambda r: r.data.run_ranges, ((5, 5),)),
        ("config.Site.whitelist = ('T3_XX_Local',)", lambda r: r.sites.whitelist, ("T3_XX_Local",)),
        ("config.Data.userInputFiles = map(str, [1, 2])", lambda r: r.data.user_files, ("1", "2")),
        ("config.JobType.pluginName = 'ANALYSIS'", lambda r: r.payload.job_type, "Analysis"),
        ("config.JobType.outputFiles = ['file:a.root']", lambda r: r.payload.output_files, ("a.root",)),
        ("config.section_('Mine'); del config.Debug", lambda r: r.warnings, ()),
        ("config.section_('Ads').Era = 'C'", lambda r: r.ads, {"Era": "C"}),
        (
            f"{ON_DATASET}config.Data.inputBlocks = [{BLOCK!r}]",
            lambda r: r.data.blocks,
            (f"{DATASET}#{BLOCK}",),
        ),
        (
            "config.Site.requireAccelerator = True; config.Site.acceleratorParams = {'GPUMemoryMB': '4000'}",
            lambda r: r.payload.gpu.memory_mb,
            4000,
        ),
        (
            "config.JobType.pluginName = 'PrivateMC'; config.Data.userInputFiles = None\n"
            "config.Data.splitting = 'EventBased'; config.Data.unitsPerJob = 500\n"
            "config.Data.lumisPerFile = 4",
            lambda r: r.data.events_per_lumi,
            125,
        ),
        (
            "import copy, pickle; config = pickle.loads(pickle.dumps(copy.deepcopy(config)))\n"
            "exec(str(config)); assert not hasattr(config.Data, 'lumiMask')",
            lambda r: r.payload.script,
            "job.sh",
        ),
    ],
)
def test_a_habit_means_what_it_means_to_crab(tmp_path, lines, value_of, wanted):
    assert value_of(read(write_config(tmp_path, lines))) == wanted


def test_the_three_formats_agree_also_on_old_names(tmp_path):
    table = {
        "General": {"requestName": "old", "saveLogs": 1, "workArea": "projects", "instance": "preprod"},
        "JobType": {"scriptExe": "job.sh", "maxmemory": "2500", "numcores": 2, "pyCfgParams": ["a=1"]},
        "Data": {
            "splitting": "FileBased",
            "unitsPerJob": 1,
            "userInputFile": "files.txt",
            "outlfn": "/store/x",
        },
        "Site": {"storageSite": "T3_XX_Local"},
    }
    pairs = {section: keys.items() for section, keys in table.items()}
    toml = "".join(f"[{s}]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in pairs[s]) for s in pairs)
    python = "\ufeff" + HEAD + "".join(f"config.{s}.{k} = {v!r}\r\n" for s in pairs for k, v in pairs[s])
    forms = {"t.json": json.dumps(table), "t.toml": toml, "t.PY": python}
    write_files(tmp_path, {**forms, "job.sh": "", "files.txt": "/store/a.root\n"})
    first, *others = (replace(read(tmp_path / name), name="") for name in forms)
    assert others == [first, first]
    assert (first.resources.memory_mb, first.resources.cores, first.output.save_logs) == (2500, 2, True)
    assert (first.data.user_files, first.output.lfn_base) == (("/store/a.root",), "/store/x")
    words = ["transferLogs", "maxMemoryMB", "userInputFiles", "outLFNDirBase", "instance", "pyCfgParams"]
    assert all(word in warning for word, warning in zip(words, first.warnings, strict=True))


def test_all_mistakes_come_at_once_and_none_that_only_follows_from_another(tmp_path):
    lines = """
config.General.requestName = "a b"
config.General.transferLogs = "False"
config.JobType.maxMemoryMB = 9000
config.JobType.priority = 2**40
config.JobType.inputFiles = ["gone.txt", "*.nothing"]
config.JobType.outputFiles = ["*.root"]
config.Data.unitsPerJob = "many"
config.Data.splitting = "EventBased"
config.Data.lumiMask = "gone.json"
config.Data.runRange = "5-3"
config.Data.ignoreGlobalBlacklist = True
config.Site.whitlist = []
config.Debug.extraJDL = ["universe = local"]
"""
    with pytest.raises(Refuse) as refusal:
        read(write_config(tmp_path, lines))
    head, *mistakes = str(refusal.value).splitlines()
    words = ["'a b'", "takes for true", "9000", "priority", "gone.txt", "*.nothing", "'*.root'"]
    words += ["unitsPerJob", "for PrivateMC", "gone.json", "backwards", "whitelist?", "universe"]
    words += ["Site.ignoreGlobalBlacklist?"]
    assert head == "14 things are wrong:"
    assert [sum(word in mistake for mistake in mistakes) for word in words] == [1] * 14


def test_a_flood_of_mistakes_is_cut_short(tmp_path):
    with pytest.raises(Refuse, match=r"^At least 40 things"):
        read(write_task(tmp_path, Data={f"key{number}": 1 for number in range(200_000)}))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("print 'old'", r"crabConfig.py, line 7: SyntaxError.*for Python 2"),
        ("\nimport os; os.environ['NO_SUCH']", r"line 8: KeyError: 'NO_SUCH'"),
        ("open('gone.txt')", r"line 7: FileNotFoundError.*gone.txt"),
        ("import FWCore.ParameterSet.Config", r"run `cmsenv`"),
        ("import sys; sys.exit(3)", "exits with 3"),
        ("import os; os._exit(4)", "with status 4"),
        ("del config", "makes no CRAB configuration"),
        ("config.Dta.splitting = 1", "no section Dta"),
        ("config.Data.unitsPerJob = print", "Data.unitsPerJob is a builtin"),
        ("config.General.activity = '\\ud800'", "General.activity"),
        ("config.JobType.pluginName = 'CopyCat'", "^JobType.pluginName.*`crab submit`"),
        ("config.JobType.externalPluginFile = 'x.py'", "externalPluginFile"),
        ("config.JobType.maxmemory = config.JobType.maxMemoryMB = 5", "given twice"),
        ("config.JobType.inputFiles = ['.crab_x']", "wrapper's"),
        ("del config.Data.unitsPerJob", "needs Data.unitsPerJob"),
        ("config.JobType.psetName = 'gone_cfg.py'", "psetName names 'gone_cfg.py'"),
        (
            "from CRABAPI.RawCommand import crabCommand\ntry: crabCommand('submit')\nexcept Exception: pass",
            "line 8: it submits tasks itself",
        ),
    ],
)
def test_a_configuration_that_cannot_be_used_is_explained(tmp_path, lines, message):
    (tmp_path / ".crab_x").touch()
    with pytest.raises(Refuse, match=message):
        read(write_config(tmp_path, lines))


def test_it_runs_in_a_process_of_its_own_without_our_variables_and_not_for_ever(tmp_path, monkeypatch):
    monkeypatch.setenv("TASKWORKER_REDIS_URL", "redis://:secret@localhost")
    lines = "import os; config.Ads.Seen = [os.getpid(), os.environ.get('TASKWORKER_REDIS_URL', '')]"
    pid, secret = read(write_config(tmp_path, lines)).ads["Seen"]
    assert (pid != os.getpid(), secret) == (True, "")
    with pytest.raises(Refuse, match="stopped after"):
        read(write_config(tmp_path, "while True: pass"), task_files={"time_limit_s": 0.2})


def test_the_production_settings_run_no_python(tmp_path, monkeypatch):
    production = tomllib.loads((ROOT / "config/production/taskworker.toml").read_text())
    monkeypatch.setenv("CMSSW_BASE", str(tmp_path))
    monkeypatch.setenv("CMSSW_VERSION", "CMSSW_14_0_7")
    config = write_config(tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w')")
    for path in (config, write_task(tmp_path, JobType={"psetName": config.name})):
        with pytest.raises(Refuse, match=r"task_files\.run_python"):
            read(path, task_files=production["task_files"])
    assert not (tmp_path / "ran").exists()


def test_inputs_are_patterns_and_are_sought_where_crab_seeks_them_first(tmp_path, monkeypatch):
    files = [
        "crab/a.json",
        "a.json",
        "crab/sf_1.txt",
        "crab/sf_2.txt",
        "odd[1].txt",
        "pkg/x.py",
        "pkg/.git/HEAD",
    ]
    write_files(tmp_path, {name: name for name in files})
    monkeypatch.chdir(tmp_path)
    config = write_config(
        tmp_path / "crab", "config.JobType.inputFiles = ['file:a.json', 'sf_*', 'odd[1].txt', 'pkg/']"
    )
    sent = sandbox_of(config)
    assert sorted(sent) == ["a.json", "job.sh", "odd[1].txt", "pkg/x.py", "sf_1.txt", "sf_2.txt"]
    assert sent["a.json"] == b"a.json"


def test_names_that_clash_with_an_archive_are_reported(tmp_path):
    old, new = {"./job.sh": "old", "lib/a.so": "", "cards/x": ""}, {"lib/a.so": "", "cards/y": ""}
    write_files(tmp_path, {"a.tgz": tar_of(old), "b.tar.gz": tar_of(new), "cards/y": "", "no.tar": "text"})
    config = write_config(tmp_path, "config.JobType.inputFiles = ['a.tgz', 'b.tar.gz', 'cards', 'no.tar']")
    assert [warning.partition(". ")[0] for warning in read(config).warnings] == [
        "a.tgz holds job.sh, which the task also sends",
        "b.tar.gz holds cards/y, which the task also sends",
        "a.tgz and b.tar.gz both hold lib/a.so",
    ]


def test_a_mask_is_fetched_from_its_address(tmp_path):
    write_files(tmp_path, {"golden.json": '\ufeff{"7": [[1, 3]]}', "large.json": " " * (2 << 20)})
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    Thread(target=server.serve_forever, daemon=True).start()

    def mask(name):
        lines = f"{ON_DATASET}config.Data.lumiMask = 'http://127.0.0.1:{server.server_port}/{name}'"
        return read(write_config(tmp_path, lines), limits={"max_task_file_mb": 1}).data.lumi_mask

    try:
        assert mask("golden.json") == {7: [(1, 3)]}
        for name, words in (("gone.json", "404"), ("large.json", "limit of 1 MB")):
            with pytest.raises(Refuse, match=rf"Data\.lumiMask.*{words}"):
                mask(name)
    finally:
        server.shutdown()
        server.server_close()


def test_a_file_in_latin_1_may_make_its_mask_with_lumi_list(tmp_path):
    path = write_config(tmp_path)
    lines = f"""from CRABClient.LumiList import LumiList
import WMCore.DataStructs.LumiList
from FWCore.PythonUtilities.LumiList import LumiList as OfCmssw
mask = LumiList(runs=[7]) & OfCmssw(lumis=[(7, 2), (8, 2)])
mask |= WMCore.DataStructs.LumiList.LumiList(lumis=[(7, 3)])
config.Data.lumiMask = "{tmp_path}/m.json"
mask.writeJSON(config.Data.lumiMask)
config.section_("Ads").Who = "Zo\xe9"
"""
    path.write_text(f"# -*- coding: latin-1 -*-\n{path.read_text()}{lines}", encoding="latin-1")
    request = read(path)
    assert (request.data.lumi_mask, request.ads) == ({7: [(2, 3)]}, {"Who": "Zo\xe9"})
