"""crabserver's S3 cache with a certificate from a public authority, as at CERN."""

import pytest

from tests.support.certificates import Authority
from tests.support.crabserver.desk import record_named
from tests.support.service import run_cli
from tests.support.waiting import eventually

pytest_plugins = ["tests.support.crabserver.fixtures"]


@pytest.mark.long
def test_a_task_says_that_the_cache_is_not_trusted_and_goes_on_once_the_system_trusts_it(
    crabserver, deploy, tmp_path
):
    public = Authority(tmp_path / "public", "Public CA")
    _, cache = crabserver._servers
    cache.tls = public.server_context(public.server(), require_client=False)
    trusting = {"SSL_CERT_FILE": str(public.ca_file)}
    service = deploy(crabserver.settings(), worker=False)
    worker = service.start_worker()

    name = crabserver.submit(record_named("held"))
    eventually(lambda: "held up" in str(crabserver.row(name)["tm_task_warnings"]), "a warning in the row")
    row = crabserver.row(name)
    fault = "cache does not answer: this TaskWorker does not trust its certificate"
    assert row["tm_task_status"] == "QUEUED" and str(row["tm_task_warnings"]).count(fault) == 1
    assert fault in service.cli("doctor", check=1).stdout
    run_cli("doctor", env=service.env | trusting, check=0)

    worker.stop()
    service.start_worker(**trusting)
    eventually(lambda: crabserver.row(name)["tm_task_status"] == "SUBMITTED", "the submission")
    assert crabserver.object_of(name, "runtimefiles")
