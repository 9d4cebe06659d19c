"""A task file and a crabserver record that say the same give the same request."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from plugins.crabserver.translate import task_request
from tests.support.cmsenv import write_files
from tests.support.task_files import HEAD, read
from worker.engine.admission import admitted
from worker.model.base import replace
from worker.settings import Settings

pytestmark = pytest.mark.slow

WORD = st.from_regex(r"[A-Za-z][A-Za-z0-9_]{0,7}", fullmatch=True)
SITES = st.lists(st.sampled_from(["T2_CH_CERN", "T2_US_*", "T3_XX_Local"]), max_size=2)
COUNT = st.integers(1, 5000)
FLAG = st.sampled_from([True, False, 1, 0])
DATASET = "/Muon/Run2024A-v1/MINIAOD"
UNITS = {"FileBased": "files", "LumiBased": "lumis", "Automatic": "minutes"}

# Each key with its column, as the client and the server pass it on.
ANY_TASK = {
    "General.activity": ("tm_activity", WORD),
    "General.transferOutputs": ("tm_transfer_outputs", FLAG),
    "General.transferLogs": ("tm_save_logs", FLAG),
    "General.failureLimit": ("tm_fail_limit", st.integers(0, 9)),
    "JobType.scriptArgs": ("tm_scriptargs", st.lists(WORD.map("{}=1".format), max_size=2)),
    "JobType.outputFiles": ("tm_outfiles", st.lists(WORD.map("{}.root".format), max_size=2)),
    "JobType.maxMemoryMB": ("tm_maxmemory", st.integers(1, 3000)),
    "JobType.numCores": ("tm_numcores", st.integers(1, 8)),
    "JobType.priority": ("tm_priority", st.integers(-5, 99)),
    "JobType.generator": ("tm_generator", st.sampled_from(["lhe", "pythia"])),
    "JobType.cmsswRelease": ("tm_job_sw", st.just("CMSSW_14_0_7")),
    "JobType.scramArch": ("tm_job_arch", st.just("el8_amd64_gcc12")),
    "JobType.eventsPerLumi": ("tm_events_per_lumi", COUNT),
    "Data.totalUnits": ("tm_totalunits", st.sampled_from([-1, 0.25, 1, 1e6]) | COUNT),
    "Data.inputDBS": ("tm_dbs_url", st.just("https://dbs.example.org/dbs/prod/phys03/DBSReader")),
    "Data.allowNonValidInputDataset": ("tm_nonvalid_input_dataset", FLAG),
    "Data.ignoreLocality": ("tm_ignore_locality", FLAG),
    "Data.outLFNDirBase": ("tm_output_lfn", WORD.map("/store/group/g{}".format)),
    "Data.outputPrimaryDataset": ("tm_primary_dataset", WORD),
    "Data.outputDatasetTag": ("tm_publish_name", WORD),
    "Data.publication": ("tm_publication", FLAG),
    "Data.publishDBS": ("tm_publish_dbs_url", st.just("https://dbs.example.org/dbs/prod/phys03/DBSWriter")),
    "Site.storageSite": ("tm_asyncdest", st.just("T2_CH_CERN")),
    "Site.whitelist": ("tm_site_whitelist", SITES),
    "Site.blacklist": ("tm_site_blacklist", SITES),
    "Site.ignoreGlobalBlacklist": ("tm_ignore_global_blacklist", FLAG),
    "User.voGroup": ("tm_user_group", WORD | st.just("")),
    "User.voRole": ("tm_user_role", WORD),
    "Debug.extraJDL": ("tm_extrajdl", st.lists(st.sampled_from(["+A=1", "+B=word"]), max_size=2)),
    "Debug.scheddName": ("tm_schedd", WORD),
    "Debug.oneEventMode": ("tm_one_event_mode", FLAG),
}
NOT_AUTOMATIC = {"JobType.maxJobRuntimeMin": ("tm_maxjobruntime", COUNT)}
ON_DATASET = {"Data.secondaryInputDataset": ("tm_secondary_input_dataset", st.just("/Muon/Run2024A-v1/RAW"))}


class Twins:
    def __init__(self):
        self.keys, self.row, self.files = {}, {"tm_user_config": {}}, {"job.sh": ""}

    def say(self, key, column, value, sent=None):
        self.keys[key] = value
        self.row[column] = value if sent is None else sent

    def draw_some(self, draw, table):
        for key, (column, values) in table.items():
            if draw(st.booleans()):
                value = draw(values)
                forms = {"tm_extrajdl": repr(value), "tm_publish_name": f"{value}-{'0' * 32}"}
                self.say(key, column, value, ("T" if value else "F") if values is FLAG else forms.get(column))

    def draw_input(self, draw):
        if draw(st.booleans()):
            names = draw(st.lists(WORD.map("/store/{}.root\n".format), min_size=1, max_size=3))
            return self.say("Data.userInputFiles", "tm_user_files", names, [name.strip() for name in names])
        self.say("Data.inputDataset", "tm_input_dataset", DATASET)
        self.say("Data.useParent", "tm_use_parent", parent := draw(FLAG), int(parent))
        self.draw_some(draw, ON_DATASET)
        blocks, partial = draw(st.lists(st.uuids().map(str), max_size=2)), draw(st.booleans())
        self.keys |= {"Data.inputBlocks": blocks or None, "Data.partialDataset": partial}
        self.row["tm_user_config"] |= {
            "inputblocks": [f"{DATASET}#{b}" for b in blocks],
            "partialdataset": partial,
        }
        if mask := draw(st.dictionaries(COUNT.map(str), COUNT, max_size=2)):
            self.keys["Data.lumiMask"] = "mask.json"
            self.files["mask.json"] = json.dumps({run: [[1, last]] for run, last in mask.items()})
            self.row["tm_split_args"] |= {
                "runs": list(mask),
                "lumis": [f"1,{last}" for last in mask.values()],
            }


@st.composite
def twins(draw):
    both = Twins()
    splitting = draw(st.sampled_from([*UNITS, "EventAwareLumiBased", "EventBased"]))
    both.say("JobType.pluginName", "tm_job_type", "PrivateMC" if splitting == "EventBased" else "Analysis")
    both.say("JobType.scriptExe", "tm_scriptexe", "./job.sh", "job.sh")
    both.say("JobType.minMicroarch", "tm_job_min_microarch", draw(st.sampled_from(["any", "x86-64-v3"])))
    both.say("Data.splitting", "tm_split_algo", splitting)
    both.say(
        "Data.unitsPerJob",
        "tm_split_args",
        n := draw(COUNT),
        {f"{UNITS.get(splitting, 'events')}_per_job": n},
    )
    both.draw_some(draw, ANY_TASK | ({} if splitting == "Automatic" else NOT_AUTOMATIC))
    if splitting != "EventBased":
        both.draw_input(draw)
    if draw(st.booleans()):
        gpu = draw(st.sampled_from([None, {"GPUMemoryMB": "4000"}, {"GPURuntime": "12.4"}]))
        both.keys |= {"Site.requireAccelerator": True, "Site.acceleratorParams": gpu}
        both.row["tm_user_config"] |= {"requireaccelerator": True, "acceleratorparams": gpu}
    return both


@settings(max_examples=120, suppress_health_check=list(HealthCheck))
@given(both=twins(), in_python=st.sampled_from([False, False, False, True]))
def test_a_file_and_a_record_that_say_the_same_give_the_same_request(tmp_path, both, in_python):
    table = {}
    for name, value in both.keys.items():
        section, key = name.split(".")
        table.setdefault(section, {})[key] = value
    python = HEAD + "".join(f"config.{name} = {value!r}\n" for name, value in both.keys.items())
    write_files(tmp_path, both.files | {"t.json": json.dumps(table), "t.py": python})
    from_file = read(tmp_path / ("t.py" if in_python else "t.json"))

    row = both.row | {"tm_taskname": from_file.name, "tm_username": from_file.user.name}
    from_record = admitted(task_request(row), Settings())
    # They differ in who hears of the task, and in where its sandbox lies.
    sandbox = {"sandbox": from_file.sandbox, "sandbox_sources": from_file.sandbox_sources}
    assert replace(from_record, origin="local", **sandbox) == from_file
