"""The artifact store on S3, over HTTP on loopback."""

import io
import json
import random
import shutil
import time
import tracemalloc

import pytest

from actions.recurring.cleanup import Expire
from plugins.crabserver.clients import copy_sandbox
from tests.support.certificates import Authority
from tests.support.pool import ONE, TWO
from tests.support.s3 import S3Server, old_gateway
from tests.support.stored_tasks import MB, add, request, service
from worker.contracts.storage import StoreFull
from worker.errors import Refuse, Retry, SettingsError
from worker.stack.children import free_port
from worker.store import remote_artifacts
from worker.store.artifacts import open_store
from worker.store.remote_artifacts import IN_MEMORY_BYTES


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    yield server
    server.process.kill()
    server.stop()


@pytest.fixture
def s3(server, monkeypatch):
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    return server


def test_artifacts_are_stored_listed_and_deleted_by_task(s3):
    store = open_store("s3://taskworker/listed/")
    assert store.tasks() == []
    large = random.Random(1).randbytes(IN_MEMORY_BYTES + 1)
    for task, content in (("1:a", b""), ("1:a", large), ("1:ab", b"small")):
        assert store.of(task).get(store.of(task).put(content)) == content
    assert sorted(store.tasks()) == ["1:a", "1:ab"]
    assert store.last_write("1:a") == pytest.approx(time.time(), abs=300)

    store.delete("1:a")
    store.delete("1:a")
    assert [key.split("/")[1] for key in s3.objects() if key.startswith("listed/")] == ["1:ab"]


def test_a_large_artifact_is_never_whole_in_memory(s3, tmp_path):
    files, large = open_store("s3://taskworker/large").of("1:a"), tmp_path / "large"
    files.put(b"loads the client")
    with large.open("wb") as file:
        file.truncate(64 * MB)
    tracemalloc.start()
    try:
        files.get_file(files.put_file(large), tmp_path / "back")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (tmp_path / "back").stat().st_size == 64 * MB and peak < 48 * MB


def test_a_quota_is_noticed_refuses_new_work_and_is_made_room_under(s3, monkeypatch, tmp_path, redis_url):
    with old_gateway(s3, Authority(tmp_path), quota=6 * MB) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        storage = {"artifacts_reserve_mb": 1}
        services, _ = service(tmp_path, redis_url, artifacts_url="s3://taskworker/quota", storage=storage)
        for days, size_mb in ((1, 1.5), (2, 1), (3, 3)):
            add(services, f"1:d{days}", days, file_mb=size_mb)
        with pytest.raises(StoreFull, match="QuotaExceeded"):
            services.artifacts.of("1:d1").put(bytes(2 * MB))
        for _ in range(2):  # it stays full although nobody tries another write
            Expire().run(services, "")
            with pytest.raises(Refuse, match="artifact store is full"):
                services.commands.submit(request("1:new"))

        storage["min_keep_days"] = 0
        services, _ = service(tmp_path, redis_url, artifacts_url="s3://taskworker/quota", storage=storage)
        Expire().run(services, "")
        assert sorted(services.artifacts.tasks()) == ["1:d1", "1:d2"]
        services.commands.submit(request("1:new"))
        services.artifacts.of("1:d1").put(bytes(2 * MB))


def test_our_unfinished_uploads_are_aborted_once_they_are_old(s3, monkeypatch):
    def unfinished():
        return {upload["Key"] for upload in s3.client.list_multipart_uploads(Bucket="taskworker")["Uploads"]}

    ours, others = f"parts/1:a/{'0' * 64}", {"parts/backup.tar", f"parts2/1:a/{'0' * 64}"}
    for key in (ours, *others):
        s3.client.create_multipart_upload(Bucket="taskworker", Key=key)
    for age_s, left in ((10**9, {ours, *others}), (-60, others)):  # moto dates them all in 2010
        monkeypatch.setattr(remote_artifacts, "ABANDONED_S", age_s)
        open_store("s3://taskworker/parts").remove_partial_files()
        assert unfinished() == left


def test_a_gateway_that_rejects_the_newer_checksums_can_be_used(s3, monkeypatch, tmp_path):
    s3.client.put_object(Bucket="taskworker", Key="cache/alice/sandboxes/a.tgz", Body=b"sandbox")
    with old_gateway(s3, Authority(tmp_path)) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        store = open_store("s3://taskworker/old")
        for content in (b"small", bytes(IN_MEMORY_BYTES + 1)):
            assert store.of("1:a").get(store.of("1:a").put(content)) == content
        store.delete("1:a")
        assert store.tasks() == []
        copy_sandbox("s3://taskworker/cache", "alice", "a.tgz", tmp_path / "a.tgz", 1)
        assert (tmp_path / "a.tgz").read_bytes() == b"sandbox"

        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        with pytest.raises(Retry, match="The artifact store failed"):
            open_store("s3://taskworker/old").of("1:a").put(b"small")


def test_a_write_that_breaks_off_publishes_nothing(s3):
    class Breaking(io.BytesIO):
        def read(self, size):
            if self.tell() > IN_MEMORY_BYTES:
                raise OSError("the disk failed")
            return super().read(size)

    with pytest.raises(OSError, match="the disk failed"):
        open_store("s3://taskworker/broken").write("1:a", "0" * 64, Breaking(bytes(2 * IN_MEMORY_BYTES)))
    assert not [key for key in s3.objects() if key.startswith("broken/")]


def test_trouble_with_the_store_is_retried_and_a_wrong_scheme_is_not(s3, monkeypatch, tmp_path):
    with pytest.raises(Retry, match="The artifact store failed"):
        open_store(s3.url).of("1:a").get("0" * 64)
    with pytest.raises(SettingsError, match="artifacts_url"):
        open_store("s4://taskworker").of("1:a").put(b"")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with pytest.raises(Retry, match="Could not connect"):
        open_store(s3.url).of("1:a").put(b"")
    with pytest.raises(Retry, match=r"cache cannot be read.*Could not connect"):
        copy_sandbox(s3.url, "alice", "a.tgz", tmp_path / "a.tgz", 1)


@pytest.mark.long
def test_two_workers_with_no_folder_in_common_run_a_task(s3, deploy, tmp_path):
    service = deploy({"artifacts_url": s3.url}, s3.variables, worker=False)

    def start_on(host):
        (tmp_path / host).mkdir()
        return service.start_worker(TASKWORKER_HOME=f"{tmp_path}/{host}/home", TMPDIR=f"{tmp_path}/{host}")

    for schedd in (ONE, TWO):
        service.services.stats.set_drained(schedd, True)
    first = start_on("first")
    task = service.task("echo job $1 > out.txt", jobs=2, JobType={"outputFiles": ["out.txt"]})
    name = service.cli("submit", task).stdout.strip()
    shutil.rmtree(task.parent)
    service.until(name, lambda record: record.waiting_for)

    second = start_on("second")
    first.stop()
    shutil.rmtree(tmp_path / "first")
    service.services.stats.set_drained(ONE, False)
    assert service.wait(name)["status"] == "COMPLETED"
    assert '"DagmanCreator"' in first.log.read_text() and '"DagmanCreator"' not in second.log.read_text()
    assert "Submitted round 0" in second.log.read_text()

    checks = json.loads(service.cli("doctor", "--json").stdout)["checks"]
    assert [check["detail"] for check in checks if s3.url in check["detail"]]
    second.stop()
    shutil.rmtree(tmp_path / "second")
    service.cli("getoutput", name, "--out", tmp_path / "out")
    assert [(tmp_path / f"out/out_{job}.txt").read_text() for job in (1, 2)] == ["job 1\n", "job 2\n"]
    assert {key.split("/")[1] for key in s3.objects() if key.startswith("artifacts/")} == {name}
    assert not (service.settings.home_path / "artifacts").exists()
