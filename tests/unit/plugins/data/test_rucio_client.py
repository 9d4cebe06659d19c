"""The client against a real Rucio."""

import pytest

from plugins.data.rucio_client import Did, RucioClient, ignoring
from plugins.data.web import ErrorReply
from plugins.settings import DataSettings
from tests.support.rucio.tenant import TAPE, TWO, Tenant
from worker.api import Fail, Retry, https_client
from worker.settings.core import CertificateSettings

DATASET = "/Muon/Run2024A-v1/AOD"


@pytest.fixture
def log_in(rucio):
    with https_client(CertificateSettings(**rucio.root.tls), 100) as client:
        yield lambda account=None: RucioClient(client, DataSettings(rucio_url=rucio.url), account)


def test_a_rule_is_made_changed_and_deleted_and_a_turn_moves_only_its_own_tests_rules(rucio, log_in):
    client, neighbour = log_in("crab_input"), Tenant(rucio.root)
    rucio.root.connect(rucio.root.add_node(TAPE), rucio.root.add_node(TWO))
    for tenant in (neighbour, rucio):
        tenant.add_block(f"{DATASET}#1", {TAPE: ["/a", "/b"]})
        rucio.root.set_quota(tenant.user, TWO, 10**6)
        body = {"dids": [Did(tenant.scope, DATASET)], "account": tenant.user, "copies": 1}
        body |= {"rse_expression": TWO, "asynchronous": True, "lifetime": 10**5}
        client.post("rules/", body)
    [rule_id] = (rule["id"] for rule in rucio.rules())
    with pytest.raises(Retry) as caught:
        client.post("rules/", body)
    assert caught.value.kind == "DuplicateRule"

    rucio.turn(files=["/a"])
    assert client.get(f"rules/{rule_id}", dict)["locks_ok_cnt"] == 1
    rucio.turn()
    assert [rule["state"] for rule in client.rows("rules/", dict, account=rucio.user)] == ["OK"]
    assert [rule["state"] for rule in neighbour.rules()] == ["INJECT"]

    client.put(f"rules/{rule_id}", {"options": {"comment": "Changed"}})
    client.delete(f"rules/{rule_id}")
    assert [(rule["comments"], bool(rule["expires_at"])) for rule in rucio.rules()] == [("Changed", True)]


def test_errors_are_told_apart_by_their_class(rucio, log_in):
    with pytest.raises(Fail, match="does not accept this service's certificate or account"):
        log_in(rucio.user)
    client, path = log_in(), f"dids/{Did(rucio.scope, DATASET).path}"
    with pytest.raises(Fail, match=r"lacks a permission \(Account crab_server can not add"):
        client.post(path, {"type": "CONTAINER"})
    with ignoring("DataIdentifierNotFound"):
        client.get(path, dict)
    with pytest.raises(ErrorReply, match="404"), ignoring("DuplicateRule"):
        client.get(path, dict)


def test_a_users_proxy_logs_in(rucio):
    proxy = rucio.authority.proxy(rucio.authority.client(rucio.user))
    with https_client(CertificateSettings(certificate=str(proxy), ca=rucio.root.tls["ca"]), 100) as http:
        client = RucioClient(http, DataSettings(rucio_url=rucio.url), rucio.user)
        path = f"dids/{Did(f'user.{rucio.user}', DATASET).path}"
        client.post(path, {"type": "CONTAINER"})
    assert rucio.call("GET", path)[0]["account"] == rucio.user
