"""The units' own command lines, on the production Redis with its password and TLS."""

import os
import subprocess

import pytest
from kombu.exceptions import OperationalError
from prometheus_client.parser import text_string_to_metric_families

from tests.support.certificates import Authority
from tests.support.pool import ONE, TWO
from tests.support.production import PROMTOOL, TlsRedis, page, start_unit
from tests.support.waiting import eventually
from worker.engine.app import make_app
from worker.monitoring.redis_checks import check_redis
from worker.services import Services
from worker.settings import Settings
from worker.stack.children import free_port
from worker.store import heartbeats, workers

TASKS = int(os.environ.get("TEST_RESTART_TASKS", 12))


@pytest.fixture
def redis(tmp_path):
    server = TlsRedis(tmp_path / "tls")
    yield server
    server.stop()


def samples(text):
    families = text_string_to_metric_families(text)
    return {
        (sample.name.removeprefix("taskworker_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.mark.timeout(600)
@pytest.mark.long
def test_a_rolling_restart_under_load_loses_nothing_and_the_metrics_add_up(redis, deploy, pool):
    port = free_port()
    service = deploy({"redis_url": redis.url, "monitoring": {"metrics_port": port}}, worker=False)
    exporter = start_unit(service, "taskworker-metrics")

    def start(instance):
        worker = start_unit(service, "taskworker-worker@", instance)
        identity = workers.worker_id(worker.process.pid)
        worker.wait_until(lambda: identity in heartbeats.alive(service.services.redis))
        return worker

    running = {instance: start(instance) for instance in "ab"}
    names = []
    for instance in "abab":
        batch = [service.submit(service.task()) for _ in range(TASKS // 4)]
        names += batch
        service.until(batch[0], lambda record: record.rounds)
        running[instance].process.terminate()
        assert running[instance].process.wait(120) == 0
        running[instance] = start(instance)

    for name in names:
        assert service.wait(name)["status"] == "COMPLETED"
    ran = pool.ever(f'stringListMember(CRAB_ReqName, "{",".join(names)}")', ["CRAB_ReqName", "CRAB_DAGType"])
    assert sorted((ad["CRAB_ReqName"], ad["CRAB_DAGType"]) for ad in ran) == sorted(
        (name, kind) for name in names for kind in ("BASE", "Job")
    )
    log = service.worker_log()
    assert "its process fell silent" not in log and "Traceback" not in log
    assert redis.ENCODED not in log and redis.PASSWORD not in log

    text = page(f"http://127.0.0.1:{port}/metrics").text
    subprocess.run([PROMTOOL, "check", "metrics"], input=text, text=True, check=True)
    values = samples(text)
    assert (values["tasks", "COMPLETED"], values["tasks", "SUBMITTED"]) == (len(names), 0)
    assert values["workers",] == 2
    assert values["steps_total", "DagmanSubmitter", "done"] == len(names)
    assert values["action_seconds_count", "DagmanCreator"] == len(names)
    assert values["action_seconds_sum", "DagmanCreator"] > 0
    assert sum(values["schedd_submissions_total", "success", schedd] for schedd in (ONE, TWO)) == len(names)

    redis.stop()
    assert samples(page(f"http://127.0.0.1:{port}/metrics").text) == {("redis_up",): 0}
    redis.revive()
    eventually(lambda: samples(page(f"http://127.0.0.1:{port}/metrics").text).get(("tasks", "COMPLETED")))
    exporter.process.terminate()
    assert exporter.process.wait(60) == 0


def test_flower_asks_for_a_login_and_does_not_start_without_one(redis, deploy, tmp_path):
    port = free_port()
    service = deploy({"redis_url": redis.url, "monitoring": {"flower_port": port}}, worker=False)
    folders = {"CREDENTIALS_DIRECTORY": str(tmp_path), "STATE_DIRECTORY": str(tmp_path)}
    (tmp_path / "logins").write_text("\n")
    refused = start_unit(service, "taskworker-flower", **folders)
    assert refused.process.wait(120) == 1 and "user:password" in refused.log.read_text()

    (tmp_path / "logins").write_bytes(b"\xef\xbb\xbfalice:s3cret\r\n\r\nbob:other\r\n")
    start_unit(service, "taskworker-flower", **folders)
    url = f"http://127.0.0.1:{port}"
    assert page(f"{url}/tasks").status_code == 401
    assert page(f"{url}/tasks", auth=("alice", "other")).status_code == 401
    assert page(f"{url}/tasks", auth=("bob", "other")).status_code == 200
    service.submit(service.task())
    queues = page(f"{url}/api/queues/length", auth=("alice", "s3cret")).json()
    assert queues["active_queues"] == [{"name": "celery", "messages": 1}]


def test_a_wrong_password_authority_or_host_name_is_refused_and_explained(redis, tmp_path):
    stranger = Authority(tmp_path / "stranger", "Another CA")
    wrong = {
        redis.url.replace(redis.ENCODED, "wr0ng"): "password",
        redis.url.replace(str(redis.authority.ca_file), str(stranger.ca_file)): "ssl_ca_certs",
        redis.url.replace("localhost", "127.0.0.1"): "host name",
        redis.url.replace("rediss:", "redis:").partition("?")[0]: "rediss://",
        redis.url.replace(redis.ENCODED, f"p@localhost:{redis.port}/w0rd"): "percent-encode",
    }

    def finding(url):
        found = next(check_redis(Services(Settings(redis_url=url))))
        assert "w0rd" not in str(found) and "wr0ng" not in str(found)
        return found

    assert finding(redis.url).detail == f"localhost:{redis.port} takes writes over TLS."
    for url, remedy in wrong.items():
        assert remedy in finding(url).remedy
    for url in list(wrong)[:4]:
        with pytest.raises(OperationalError), make_app(Settings(redis_url=url)).connection() as broker:
            broker.ensure_connection(max_retries=0)

    server = Services(Settings(redis_url=redis.url)).redis
    server.config_set("tls-ca-cert-file", str(redis.authority.ca_file), "tls-auth-clients", "yes")
    client = redis.authority.client("worker")
    with_certificate = f"{redis.url}&ssl_certfile={client.certificate}&ssl_keyfile={client.key}"
    assert finding(redis.url).remedy and not finding(with_certificate).remedy
    assert Services(Settings(redis_url=with_certificate)).dispatcher.backlog() == 0
