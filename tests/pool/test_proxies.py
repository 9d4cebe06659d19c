"""A user's proxy on its way from a real MyProxy server into jobs on the pool."""

import gzip
import io
import zipfile

import pytest
from cryptography import x509

from tests.support.myproxy import running_grid
from tests.support.pool import RealPool
from tests.support.waiting import eventually
from worker.model.request import Submitter
from worker.store import keys

HOUR = 3600
EXPIRY = "x509UserProxyExpiration"
LIMITED = bytes.fromhex("2b060104019b5001010109")
# Returns the certificates, without the key, of the proxy that it starts with and of a later, longer one.
WATCH_PROXY = """
python3 - <<'END'
import os, pathlib, re, ssl, time
proxy = pathlib.Path(os.environ["X509_USER_PROXY"])
def show(name):
    ssl.create_default_context().load_cert_chain(proxy)
    open(name, "w").writelines(re.findall("(?s)-+BEGIN CERT.*?END CERTIFICATE-+.", proxy.read_text()))
def end():
    return ssl.cert_time_to_seconds(ssl._ssl._test_decode_cert(proxy)["notAfter"])
show("first.pem")
first_end = end()
pathlib.Path(os.environ["_CONDOR_SCRATCH_DIR"], "watching").touch()
while end() < first_end + 3600:
    time.sleep(0.2)
show("second.pem")
END
"""


@pytest.fixture
def pool(tmp_path):
    """Its shadows notice a new proxy at once. Its starters keep quiet: if they call each other at the same
    moment, both hang for a minute."""
    config = (
        "SHADOW_CHECKPROXY_INTERVAL = 1",
        "STARTER_INITIAL_UPDATE_INTERVAL = 999",
        "STARTER_UPDATE_INTERVAL = 999",
    )
    pool = RealPool(tmp_path / "pool", "\n".join(["", *config, ""]))
    yield pool
    pool.stop()


@pytest.fixture
def grid(tmp_path):
    with running_grid(tmp_path / "grid") as grid:
        yield grid


def proxy_end(pool, name):
    """A DAG's ad has it only once the files have arrived."""
    [dag] = [dag for dag in pool.dags(name) if dag["NumJobStarts"]]
    return dag[EXPIRY]


def test_a_proxy_reaches_the_job_and_is_renewed_there(deploy, pool, grid):
    alice = grid.member("alice", "/cms/de", hours=30)
    service = deploy(grid.settings(min_hours=24, renew_interval_s=1))
    user = Submitter(name="alice", dn=alice.dn, vo="cms")
    watching = service.task(WATCH_PROXY, JobType={"outputFiles": ["first.pem", "second.pem"]})
    name = service.submit(watching, user=user)
    fits_until_it_is_queued = {"extraJDL": ["requirements = isUndefined(QDate)"]}
    idle = service.submit(service.task(Debug=fits_until_it_is_queued), user=user)
    stranger = service.submit(service.task(), user=Submitter(name="eve", dn="/DC=test/CN=eve"))

    refused = service.wait(stranger)
    assert refused["status"] == "SUBMITREFUSED" and "crab createmyproxy" in refused["failure"]
    assert not pool.dags(stranger)

    eventually(lambda: list(pool.folder.glob("execute/*/watching")), lambda: service.store.log(name)[-2000:])
    assert pool.nodes(name)[0]["CMSGroups"] == "/cms,/cms/de"
    service.until(idle, lambda record: any("could not be renewed" in text for text in record.warnings))
    eventually(lambda: pool.nodes(idle))
    before = proxy_end(pool, idle)

    redis = service.services.redis
    redis.hset(keys.task("0:damaged"), "record", "{")
    redis.set(keys.task("0:mistyped"), "text")
    for schedd in service.store.watched_schedds():  # they come first, and must not stop the renewals
        redis.zadd(keys.watched(schedd), {"0:damaged": 0, "0:mistyped": 0})
    grid.myproxy.delegate(alice, grid.service)
    eventually(lambda: proxy_end(pool, idle) > before + 130 * HOUR, lambda: service.worker_log()[-2000:])
    eventually(lambda: [job[EXPIRY] for job in pool.nodes(idle)] == [proxy_end(pool, idle)])
    service.until(idle, lambda record: not record.warnings)
    assert service.wait(name)["status"] == "COMPLETED"

    artifacts = service.services.artifacts.of(name)
    with artifacts.open(service.store.nodes(name, [0])[0]["1"].attempts[0].result) as stored:
        result = zipfile.ZipFile(stored)
        chains = [result.read(f"outputs/{which}_1.pem") for which in ("first", "second")]
    first, second = map(x509.load_pem_x509_certificates, chains)
    assert "CN=alice" in first[0].subject.rfc4514_string()
    assert not any(LIMITED in certificate.tbs_certificate_bytes for certificate in first + second)
    assert any(b"/cms/de/Role=NULL" in certificate.tbs_certificate_bytes for certificate in first)
    assert (second[0].not_valid_after_utc - first[0].not_valid_after_utc).total_seconds() > 130 * HOUR

    grid.myproxy.stop()
    for proxy in (service.folder / "home/proxies").glob("?" * 64):
        proxy.unlink()
    service.cli("kill", idle)
    assert service.wait(idle)["status"] == "KILLED" and not pool.live(idle)

    # Redis's journal, the artifact store and the worker's log all lie in this folder.
    searched = [path for path in service.folder.rglob("*") if path.is_file()]
    assert any("appendonly" in path.name for path in searched)
    assert [path for path in searched if b"PRIVATE KEY" in unpacked(path.read_bytes())] == []


def unpacked(content):
    if content.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(content))
        return b"".join(map(archive.read, archive.namelist()))
    return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
