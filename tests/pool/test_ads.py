"""What a user writes reads back from a real schedd exactly, and with its type."""

import json
import random

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from tests.support.pool import ONE
from worker.condor.writer import Expr, all_of, describe, equals
from worker.errors import Refuse
from worker.model.request import Submitter

AWKWARD = [
    "ROOT",
    "short",
    "true",
    'a "b"',
    "c\\d",
    "é",
    "$(Cluster)",
    "$ENV(HOME)",
    "",
    " a ",
    'x\\"y',
    "$$",
    "#",
]
PIECES = [
    *AWKWARD,
    '"',
    "\\",
    "$",
    "(",
    ")",
    "\t",
    "$INT(",
    "$Fq(x)",
    "$(a:b)",
    "DOLLAR",
    "'",
    ";",
    "@=end",
    "%s",
]

texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=6).map("".join)
scalars = (
    texts
    | st.booleans()
    | st.integers(-(2**63) + 1, 2**63 - 1)
    | st.floats(-1e300, 1e300, allow_subnormal=False).map(lambda x: float(f"{x:.15g}"))
)


def can_be_carried(value):
    try:
        describe({"MY.T": value})
    except Refuse:
        return False
    return True


def same(first, second):
    return json.dumps(first) == json.dumps(second)  # tells 1 from 1.0 and from true


def test_any_value_reads_back_and_a_constraint_finds_it(deploy, pool):
    service = deploy(worker=False)
    condor = service.services.condor
    service.services.directory.refresh()

    @settings(max_examples=100)
    @given(scalars | st.lists(scalars, max_size=3))
    @example(AWKWARD)
    def check(value):
        assume(can_be_carried(value))
        description = describe({"executable": "/bin/true", "hold": True, "MY.T": value, "MY.Probe": True})
        this = Expr(f"ClusterId == {pool.submit(ONE, description)}")
        (ad,) = condor.query(ONE, this, ["T"])
        assert same(ad["T"], value)
        if not isinstance(value, list):
            assert len(condor.query(ONE, all_of(this, equals("T", value)), ["T"])) == 1

    try:
        check()
    finally:
        pool.act(ONE, "Remove", "Probe =?= true")


@pytest.mark.parametrize(
    "text", ["a\nb", "a\rqueue", "ends\\", "$$(Memory)", "$$ENV(HOME)", "$(dollar)", "$INT($(Cluster))", "\0"]
)
def test_what_htcondor_cannot_carry_is_refused_by_name(text):
    with pytest.raises(Refuse, match="Label holds"):
        describe({"MY.Label": text})


def test_ads_reach_the_dag_and_the_job_and_the_job_sees_nothing_of_the_worker(deploy, pool, tmp_path):
    site = {
        "access": {"groups": {"testuser": ["/cms", "T2_XX_A"]}},
        "schedds": {"environment": {"SITE": "a 'b' \"c\" $(d)"}},
    }
    service = deploy(site, environment={"WORKER_SECRET": "s3cret"})
    rng = random.Random(1)
    drawn = ("".join(rng.choices(PIECES, k=rng.randint(1, 5))) for _ in range(150))
    values = [*AWKWARD, *filter(can_be_carried, drawn), 7, -2.5, 1.0, True, ["a", 1, 'q"', False], []]
    ads = {f"Label{number}": value for number, value in enumerate(values)}
    lines = [
        "  +Slack = RequestMemory / 10 ",
        "+Length = short",
        '+Own = "$(Cluster)"',
        "request_disk = 2 MB",
    ]
    task = service.task(
        f"(env; ls -d /pool/*/* {service.folder} $HOME/..; cat /proc/*/environ) >seen.txt 2>/dev/null; true",
        JobType={"numCores": 8, "maxJobRuntimeMin": 9000, "outputFiles": ["seen.txt"]},
        Ads=ads,
        Debug={"extraJDL": lines},
    )
    name = service.submit(task, user=Submitter(name="testuser", dn='/CN=Test "User" $(X)'))
    status = service.wait(name)
    assert status["status"] == "COMPLETED"
    assert any('+Length = "short"' in warning for warning in status["warnings"])
    assert any("lowered from 9000" in warning for warning in status["warnings"])

    (dag,), (node,) = pool.dags(name), pool.nodes(name)
    for ad in (dag, node):
        assert [(value, ad[key]) for key, value in ads.items() if not same(ad[key], value)] == []
        assert (ad["CRAB_ReqName"], ad["CRAB_UserHN"], ad["CRAB_UserDN"]) == (
            name,
            "testuser",
            '/CN=Test "User" $(X)',
        )
        assert (ad["CMS_SubmissionTool"], ad["CMSGroups"], ad["MaxWallTimeMinsRun"]) == (
            "CRAB",
            "/cms,T2_XX_A",
            2750,
        )
        assert ad["Own"] == str(ad["ClusterId"])
    assert (node["Slack"], node["Length"], node["RequestDisk"], node["CRAB_Id"]) == (20, None, 2048, "1")
    assert (node["RequestCpus"], dag["RequestCpus"], dag["CRAB_RequestedCores"]) == (8, 1, 8)
    assert (dag["JobUniverse"], dag["Requirements"], dag["JobPrio"], dag["CRAB_JobCount"]) == (7, True, 10, 1)
    assert (dag["HoldKillSig"], dag["RemoveKillSig"], dag["JobStatus"]) == ("SIGKILL", "SIGUSR1", 4)
    assert dag["CRAB_TaskEndTime"] - dag["CRAB_TaskSubmitTime"] == 30 * 86400
    assert '"c"' in dag["Environment"] and "$(d)" in dag["Environment"] and "CONDOR_ID=" in dag["Environment"]

    service.cli("getoutput", name, "--out", tmp_path / "out")
    seen = (tmp_path / "out/seen_1.txt").read_text()
    assert "_CONDOR_SCRATCH_DIR" in seen
    for secret in (
        "s3cret",
        service.redis.url,
        str(service.folder),
        "/pool/keys",
        "/pool/spool",
        "/pool/tokens",
    ):
        assert secret not in seen
