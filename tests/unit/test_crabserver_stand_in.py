"""The stand-in is as strict as crabserver, or the tests behind it would prove little."""

import pytest

from tests.support.crabserver import sample

pytest_plugins = ["tests.support.crabserver.fixtures"]

STATE = {"subresource": "state", "status": "QUEUED"}
BROKEN_RULES = [
    ("workflowdb", STATE | {"extra": "1"}, 400, "302"),
    ("workflowdb", STATE | {"command": ""}, 400, "302"),
    ("workflowdb", STATE | {"workflow": "unknown"}, 400, "303"),
    ("workflowdb?limit=1", STATE, 405, "203"),
    ("workflowdb", {"subresource": "process", "workername": "celery@host"}, 400, "302"),
    ("workflowdb", {"subresource": "success", "status": "SUBMITTED", "clusterid": "12.0"}, 400, "302"),
    ("workflowdb", {"subresource": "failure", "status": "FAILED", "failure": "x" * 1101}, 400, "302"),
    ("task", {"subresource": "updateschedd", "scheddname": "x@localhost"}, 400, "302"),
    ("task", {"subresource": "updateschedd", "scheddname": "example.org"}, 400, "302"),
    ("task", {"subresource": "addwebdir", "webdirurl": "http://127.0.0.1/a/b"}, 400, "302"),
    ("task", {"subresource": "addwebdir", "webdirurl": "http://web.localhost/~a/b"}, 400, "302"),
    ("task", {"subresource": "addwarning", "warning": "the twelfth"}, 406, "201"),
    ("task", {"subresource": "edit", "column": "no_such_column", "value": "1"}, 500, "403"),
    ("task", {"subresource": "edit", "column": "tm_dagman_status", "value": "x" * 21}, 500, "403"),
    ("workflow", {"subresource": "proceed"}, 500, "403"),
    ("workflow", {"subresource": "resubmit2"}, 500, "403"),
    ("cache", {}, 405, "204"),
    ("nothing", {}, 404, "207"),
]


def test_broken_rules_get_crabservers_errors_and_change_nothing(crabserver):
    name = crabserver.submit(sample("automatic"), tm_task_warnings=list("abcdefghijk"))
    before = crabserver.row(name)
    with crabserver.client() as client:
        for api, data, http, code in BROKEN_RULES:
            reply = client.post(api, data={"workflow": name} | data)
            assert (reply.status_code, reply.headers["X-REST-Status"]) == (http, code), (api, data)
        assert (
            client.request("DELETE", "workflow", data={"workflow": name}).headers["X-REST-Status"] == "40001"
        )
        del client.headers["Accept"]
        assert client.get("info").status_code == 406
    assert crabserver.row(name) == before
    crabserver.broken_rules.clear()


def test_writes_have_crabservers_side_effects(crabserver):
    name = crabserver.submit(sample("automatic"), tm_task_status="HOLDING", tw_name="other", clusterid=5)
    with crabserver.client() as client:
        claim = {
            "subresource": "process",
            "workername": "thief",
            "getstatus": "HOLDING",
            "status": "new",
            "limit": 1,
        }
        assert client.post("workflowdb", data=claim).json() == {"result": []}
        assert (crabserver.row(name)["tw_name"], crabserver.row(name)["tm_task_status"]) == ("thief", "new")
        client.post("workflowdb", data={"workflow": name, "status": "queued"})
        client.post("workflowdb", data={"subresource": "success", "workflow": name, "status": "submitted"})
        found = client.get("task", params={"subresource": "search", "workflow": name}).json()
        row = dict(zip(found["desc"]["columns"], found["result"], strict=True))
    assert (row["tm_task_status"], row["tm_task_command"], row["clusterid"]) == ("SUBMITTED", "None", "None")
    assert (row["tm_edm_outfiles"], row["tm_ddm_reqid"]) == ("['jets.root']", "None")


@pytest.mark.parametrize(("login", "status"), [("testuser2", 200), ("stranger", 500), ("nobody", 403)])
def test_only_the_owner_or_an_operator_may_write_to_a_task(crabserver, login, status):
    name = crabserver.submit(sample("automatic"))
    with crabserver.client(crabserver.authority.client(login)) as client:
        assert (
            client.post("task", data={"subresource": "deletewarnings", "workflow": name}).status_code
            == status
        )
    crabserver.broken_rules.clear()
