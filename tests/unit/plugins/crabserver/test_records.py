"""Reading crabserver's task records."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plugins.crabserver.fields import NOT_ACTED_ON, Heading, Resubmission, Submission, read_heading
from plugins.crabserver.translate import resubmit_request, task_request
from tests.support.crabserver import RECORDS, sample
from worker.errors import Refuse
from worker.model.jobs import Resources
from worker.model.request import GpuRequest, ResubmitRequest
from worker.model.states import Command

LUMIS = "lumibased_mask_site_lists"
SPLIT = sample(LUMIS)["tm_split_args"]
CONFIG = sample(LUMIS)["tm_user_config"]


def read(name=LUMIS, **changes):
    return task_request(sample(name, **changes))


def test_each_of_the_72_fields_is_read_or_knowingly_passed_over():
    known = {*Heading.__struct_fields__, *Submission.__struct_fields__, *Resubmission.__struct_fields__}
    for path in RECORDS.glob("*.json"):
        assert set(sample(path.stem)) == known | NOT_ACTED_ON
    assert len(known | NOT_ACTED_ON) == 72


def test_a_record_with_a_mask_and_site_lists():
    request = read()
    assert (request.user.name, request.user.vo, request.origin) == ("testuser3", "cms", "crabserver")
    assert request.user.dn.endswith("/CN=Test User 3")
    assert request.resources == Resources(memory_mb=2500, runtime_min=1250, cores=1, priority=10)
    assert (request.data.splitting, request.data.units_per_job) == ("LumiBased", 50)
    assert request.data.lumi_mask == {
        379416: [(1, 120), (135, 135), (140, 310)],
        379420: [(5, 88)],
        379433: [(1, 42), (50, 260)],
    }
    assert request.sites.whitelist == ("T2_US_*", "T2_CH_CERN", "T1_DE_KIT")
    assert request.sites.blacklist == ("T2_BR_SPRACE", "T3_*")
    assert request.payload.all_outputs == ("histos.root",)
    assert request.payload.generator is None
    assert request.output.destination == "T2_US_Nebraska"
    assert request.remote_sandbox == sample(LUMIS)["tm_user_sandbox"]
    assert request.warnings == ()


def test_a_record_with_a_gpu_and_extra_jdl():
    request = read("gpu_extra_jdl")
    assert request.extra_jdl == (
        "+CMS_ALLOW_OVERFLOW=False",
        "+CRAB_JobReleaseTimeout=30",
        '+ProjectName="tracking"',
    )
    assert request.payload.gpu == GpuRequest(
        memory_mb=8000, min_capability="7.0", max_capability="9.0", runtime="12.4"
    )
    assert (request.data.total_units, request.data.units_per_job) == (10, 1)


def test_a_generator_and_a_script():
    made = read("private_mc_eventbased", tm_generator="lhe")
    assert (made.payload.job_type, made.payload.generator) == ("PrivateMC", "lhe")
    assert (made.data.total_units, made.data.units_per_job, made.data.events_per_lumi) == (5000, 500, 500)
    assert made.data.dbs_url is made.data.lumi_mask is None
    script = read("user_files_filebased_scriptexe")
    assert (script.payload.script, script.payload.script_args) == (
        "run_skim.sh",
        ("era=2024C", "maxEvents=1000"),
    )
    assert len(script.data.user_files) == 5
    assert read("automatic").data.units_per_job == 480


@pytest.mark.parametrize(
    ("field", "value_of"),
    [
        ("tm_nonvalid_input_dataset", lambda request: request.data.allow_invalid),
        ("tm_ignore_locality", lambda request: request.data.ignore_locality),
        ("tm_ignore_global_blacklist", lambda request: request.sites.ignore_global_blacklist),
        ("tm_transfer_outputs", lambda request: request.output.transfer_outputs),
        ("tm_save_logs", lambda request: request.output.save_logs),
        ("tm_publication", lambda request: request.output.publish),
        ("tm_dry_run", lambda request: request.dry_run),
        ("tm_one_event_mode", lambda request: request.payload.one_event_mode),
    ],
)
def test_the_letter_f_is_false(field, value_of):
    values = [value_of(read(**{field: flag})) for flag in ("T", "F", "t", "f", True, False)]
    assert values == [True, False] * 3


def test_nulls_numbers_as_text_and_whole_runs():
    request = read(
        tm_totalunits=None,
        tm_use_parent=1,
        tm_job_min_microarch=None,
        tm_split_args=SPLIT | {"runs": ["100000", "99999"], "lumis": ["1,268435455"] * 2},
        tm_user_config=CONFIG
        | {
            "requireaccelerator": True,
            "acceleratorparams": {"GPUMemoryMB": "4000"},
            "inputblocks": ["/a/b/C#1"],
        },
    )
    assert (request.data.total_units, request.data.use_parent, request.payload.min_microarch) == (
        0,
        True,
        None,
    )
    assert request.data.lumi_mask == {99999: [(1, 268435455)], 100000: [(1, 268435455)]}
    assert request.payload.gpu == GpuRequest(memory_mb=4000)
    assert request.data.blocks == ("/a/b/C#1",)


def test_keys_may_be_in_any_letter_case():
    assert task_request({key.upper(): value for key, value in sample(LUMIS).items()}) == read()


def test_an_earlier_recall_changes_nothing():
    assert task_request(sample(LUMIS, tm_DDM_reqid="a" * 32)) == read()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tm_publication": "T"}, "does not publish"),
        ({"tm_user_infiles": ["x"]}, "tm_user_infiles"),
        ({"tm_split_args": SPLIT | {"splitOnRun": True}}, "splitOnRun"),
        ({"tm_user_config": CONFIG | {"acceleratorparams": {"GPURuntime": "12.4"}}}, "requireAccelerator"),
        ({"tm_user_config": CONFIG | {"newoption": 1}}, "tm_user_config.newoption"),
        ({"tm_new": "T", "tm_new_but_off": "F"}, "ignores them: tm_new."),
    ],
)
def test_what_we_do_not_do_draws_a_warning(changes, words):
    [warning] = read(**changes).warnings
    assert words in warning


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tm_maxmemory": "lots"}, "tm_maxmemory"),
        ({"tm_dry_run": "yes"}, "tm_dry_run"),
        ({"tm_job_type": "CopyCat"}, "tm_job_type"),
        ({"tm_username": None}, "tm_username"),
        ({"tm_username": "../root"}, "tm_username"),
        ({"tm_user_sandbox": "../../other/sandboxes/x.tar.gz"}, "tm_user_sandbox"),
        ({"tm_extrajdl": "[open('x', 'w')]"}, "tm_extrajdl"),
        ({"tm_extrajdl": "[" * 900}, "tm_extrajdl"),
        ({"tm_extrajdl": "[1]"}, "tm_extrajdl"),
        ({"tm_split_args": SPLIT | {"lumis": ["1,2"]}}, "3 runs but 1"),
        ({"tm_site_whitelist": "T2_US_*"}, "tm_site_whitelist"),
    ],
)
def test_a_refusal_names_its_cause(changes, words):
    with pytest.raises(Refuse, match=words):
        read(**changes)


def test_a_resubmission_keeps_limits_that_the_server_only_filled_in():
    assert resubmit_request(sample("resubmit")) == ResubmitRequest(
        job_ids=("3", "7", "12"),
        memory_mb=4000,
        runtime_min=None,
        priority=10,
        whitelist=("T2_US_*", "T2_CH_CERN", "T1_DE_KIT"),
        blacklist=("T2_BR_SPRACE", "T2_FR_IPHC"),
    )
    tail = resubmit_request(
        sample("resubmit", resubmit_jobids=["1-3"], resubmit_site_blacklist=[], resubmit_maxmemory=2500)
    )
    assert (tail.job_ids, tail.blacklist, tail.memory_mb) == (("1-3",), (), None)


def test_the_command_alone_decides_and_a_kill_needs_no_other_field():
    assert (
        read_heading(sample("resubmit", tm_task_command="KILL", tm_maxmemory=[], tm_username=7.5)).command()
        is Command.KILL
    )
    with pytest.raises(Refuse, match="tm_task_command"):
        read_heading(sample("kill", tm_task_command=None)).command()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*SPLIT, *CONFIG]), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(field=st.sampled_from(sorted(sample(LUMIS))), value=JSON)
def test_any_value_in_any_field_is_read_or_refused_by_name(field, value):
    for reader in (task_request, resubmit_request, read_heading):
        try:
            reader(sample("resubmit", **{field: value}))
        except Refuse as refusal:
            assert field in str(refusal)
