"""The stand-in is as strict as crabserver, or the tests behind it would prove little."""

import pytest

from tests.support.crabserver import sample
from tests.support.crabserver.exchanges import differences

pytest_plugins = ["tests.support.crabserver.fixtures"]


def test_calls_get_crabservers_answers_and_a_refused_one_changes_nothing(crabserver):
    name = crabserver.submit(sample("automatic"))
    before = crabserver.row(name)
    with crabserver.client() as client:
        assert differences(client, name) == []
        wide = {"subresource": "edit", "workflow": name, "column": "tm_dagman_status", "value": "x" * 21}
        assert client.post("task", data=wide).status_code == 500
        del client.headers["Accept"]
        assert client.get("info").status_code == 406
    assert crabserver.row(name) == before | {"tm_task_warnings": list("abcdefghijk")}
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
