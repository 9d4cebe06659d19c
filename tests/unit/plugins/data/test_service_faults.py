"""Faults of DBS, Rucio and the network, which only stand-ins show on demand."""

from collections import Counter

import pytest

from tests.support.cms_services import TOKEN, Block, File, Reply, dbs_error, dbs_list, rucio_error
from worker.errors import Fail, Refuse, Retry

MINI, TWO, WHOLE = "/Muon/Run2024A-v1/MINIAOD", "T2_XX_Two", "AVAILABLE"
A_LUMI = {"logical_file_name": "/a", "run_num": 1, "lumi_section_num": 1}
DBS_KNOWS_IT = Reply(dbs_list([{"dataset": MINI, "dataset_access_type": "VALID"}]))


@pytest.fixture
def look_up(task, cms, cms_settings):
    cms.blocks = [
        Block(f"{MINI}#1", [File("/a", {1: [1, 2, 4], 2: [1]})], {TWO: WHOLE}),
        Block(f"{MINI}#2", [File("/b", {2: [2, 3]}, 50)], {TWO: WHOLE}),
    ]

    def run(settings=None, **fields):
        fields = {"dataset": MINI, "splitting": "LumiBased", "units_per_job": 10, **fields}
        return task(settings=cms_settings(**settings or {}), **fields)

    return run


def names(task):
    return sorted(name for job in task.jobs for name in job.files)


@pytest.mark.parametrize(
    ("call", "reply", "error", "words"),
    [
        ("filelumis", Reply(dbs_error("query error"), 400), Retry, r"DBS .*400 Bad Request: query error\.$"),
        ("datasets", Reply(dbs_error("transaction error", 102), 400), Retry, r": transaction error\.$"),
        ("files", Reply(dbs_error("not str type", 113, " Message: no match\n"), 400), Fail, r": no match\.$"),
        ("files", Reply(b'{"unheard": "of"}', 400), Retry, r"400 Bad Request\.$"),
        ("filelumis", Reply(b"<h1>Down</h1>", 503), Retry, r"DBS .*503 Service Unavailable\.$"),
        ("filelumis", Reply(b"Limit exceeded", 429, {"Retry-After": "600"}), Retry, "429.*Limit exceeded"),
        ("filelumis", Reply(b"", 429, {"X-RateLimit-Reset": "9999999999"}), Retry, "429"),
        ("filelumis", Reply(), Retry, "it is empty"),
        ("filelumis", Reply(b"<html>Sign in</html>"), Retry, "not a JSON list"),
        ("filelumis", Reply(dbs_list([A_LUMI])[:-2]), Retry, "cannot be used"),
        ("filelumis", Reply(dbs_list([A_LUMI]), broken=True), Retry, "connection to DBS"),
        # When its database fails in mid-reply, DBS closes the list and appends the error.
        ("filelumis", Reply(dbs_list([A_LUMI]) + dbs_error("no rows")), Retry, "cannot be used"),
        ("filelumis", Reply(dbs_list([{**A_LUMI, "run_num": None}])), Retry, "run_num"),
        ("filelumis", Reply(status=302, headers={"Location": "/elsewhere"}), Retry, "302"),
        ("files", Reply(status=403), Fail, "does not accept this service's certificate"),
        ("x509", Reply(status=401), Fail, "Rucio .*certificate or account"),
        ("x509", Reply(), Retry, "no token"),
    ],
)
def test_a_bad_reply_is_never_taken_for_less_data_or_blamed_on_the_user(
    look_up, cms, call, reply, error, words
):
    cms.faults[call] = [reply] * 4
    with pytest.raises(error, match=words):
        look_up()
    assert "/elsewhere" not in cms.calls


def test_a_rucio_reply_that_breaks_off_is_retried_and_shows_no_token(look_up, cms):
    cms.faults["datasets"] = [DBS_KNOWS_IT, *[Reply(b'{"rse": "T2_XX_Two", "sta')] * 2]
    with pytest.raises(Retry, match=r"Rucio .*cannot be used") as caught:
        look_up()
    assert TOKEN not in str(caught.value)


def test_one_dropped_connection_does_not_cost_the_look_up(look_up, cms):
    cms.faults = {"filelumis": [Reply(dbs_list([A_LUMI])[:-2], broken=True)], "files": [Reply(status=502)]}
    assert look_up().plan.summary["total_lumis"] == 6


def test_a_rate_limit_repeats_only_the_call_that_met_it(look_up, cms):
    one_at_a_time = {"data": {"concurrent_requests": 1}}
    limit = Reply(b"Limit exceeded", 429, {"X-RateLimit-Reset": "1"})
    cms.faults["filelumis"] = [limit] * 2
    assert look_up(one_at_a_time).plan.summary["total_lumis"] == 6
    assert [(call.rpartition("/DBSReader/")[2], n) for call, n in Counter(cms.calls).items() if n > 1] == [
        (f"filelumis?block_name={MINI}#1", 3)
    ]
    cms.faults["filelumis"] = [limit] * 100
    with pytest.raises(Retry, match="429"):
        look_up({"data": {"request_deadline_s": 1}})


def test_a_rucio_token_that_runs_out_is_renewed_once_for_all_threads(look_up, cms):
    cms.blocks = [Block(f"{MINI}#{n}", [File(f"/{n}", {})], {TWO: WHOLE}) for n in range(30)]
    cms.calls_per_token = 20
    assert len(names(look_up(splitting="FileBased"))) == 30
    assert len(cms.tokens) == 2
    cms.calls_per_token = 0
    with pytest.raises(Fail, match=r"Rucio .*does not accept this service's certificate or account"):
        look_up()


def test_rucios_own_reason_is_given(look_up, cms):
    container = {"dataset": f"cms:{MINI}", "splitting": "FileBased"}
    cms.faults["dids"] = [rucio_error(401, "AccessDenied", "Account crab_server cannot list")]
    with pytest.raises(Fail, match=r"lacks a permission \(Account crab_server cannot list\)"):
        look_up(**container)
    assert len(cms.tokens) == 1
    cms.faults["dids"] = [
        rucio_error(400, "ValueError"),
        rucio_error(500, "DatabaseException", "It is busy."),
    ]
    with pytest.raises(Refuse, match="Rucio does not know"):
        look_up(**container)
    with pytest.raises(Retry, match=r"500 Internal Server Error: It is busy\.$"):
        look_up(**container)


@pytest.mark.parametrize("pause_s", [600, 0.05], ids=["silent", "trickling"])
def test_a_slow_reply_is_cut_at_the_deadline(look_up, cms, pause_s):
    cms.faults["datasets"] = [Reply(b"[" + b" " * 10**6 + b"]", pause_s=pause_s)]
    with pytest.raises(Retry, match=r"DBS .* did not answer within 0.3 s"):
        look_up({"data": {"request_deadline_s": 0.3}})


def test_requests_run_together_but_bounded_and_stop_at_the_first_error(look_up, cms):
    cms.blocks = [Block(f"{MINI}#{n}", [File(f"/{n}", {})], {TWO: WHOLE}) for n in range(30)]
    cms.pause_s = 0.03
    three = {"data": {"concurrent_requests": 3}}
    assert len(names(look_up(three, splitting="FileBased"))) == 30
    assert 1 < cms.most_at_once <= 3
    cms.calls.clear()
    cms.faults["files"] = [Reply(status=500)]
    with pytest.raises(Retry, match="500"):
        look_up(three)
    assert len(cms.calls) < 30


@pytest.mark.parametrize("lacking", ["certificate", "ca"])
def test_both_ends_must_show_a_trusted_certificate(look_up, cms, lacking):
    with pytest.raises(Retry, match="connection to"):
        look_up({"tls": {lacking: None}})
    assert cms.calls == []
