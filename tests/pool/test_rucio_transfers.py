"""Outputs through Rucio, with a real pool, XRootD and Rucio. In place of FTS, the test reads each source."""

import os
import shutil
import zlib

import pytest

from tests.support.pool import RealPool
from tests.support.rucio_outputs import Grid
from tests.support.waiting import eventually
from tests.support.xrootd import xrootd_site

NODE = """
USER_JOB_WRAPPER =
STARTER_JOB_ENVIRONMENT = "X509_CERT_DIR=/pool/certificates"
"""
SCRIPT = 'echo "job $CRAB_Id, attempt $CRAB_Retry" > out.txt; [ "$CRAB_Id.$CRAB_Retry" != 2.0 ] || exit 1'


@pytest.fixture
def site(rucio):
    with xrootd_site(authority=rucio.authority, user=rucio.user) as site:
        yield site


@pytest.fixture
def pool(tmp_path, site):
    shutil.copytree(site.authority.ca_folder, tmp_path / "pool/certificates")
    pool = RealPool(tmp_path / "pool", NODE)
    yield pool
    pool.stop()


@pytest.mark.long
def test_outputs_end_under_a_rule_with_one_lock_each_though_a_worker_is_killed(deploy, rucio, site):
    grid = Grid(rucio, site.url)
    service = deploy({**grid.settings(transfer_interval_s=1), "jobs": {"retry_exit_codes": [1]}})

    def submit(base, storage):
        output = {"General": {"transferLogs": True}, "JobType": {"outputFiles": ["out.txt"]}}
        task = service.task(SCRIPT, 3, **output, Data={"outLFNDirBase": base}, Site={"storageSite": storage})
        return service.submit(task, user=grid.user)

    def wait_for(*states):
        expected = dict(zip("123", states, strict=True))
        eventually(lambda: service.job_states(name) == expected, lambda: service.status(name), 150)

    def text_at(file):
        """What a transfer would find at the address that Rucio has."""
        data = site.files()[file["url"].removeprefix(site.url)]
        assert (len(data), f"{zlib.adler32(data):08x}") == (file["bytes"], file["adler32"])
        return data.decode(errors="replace").strip()

    base = f"/store/user/rucio/{rucio.user}"
    name = submit(base, grid.far)
    refused = {submit("/store/user/bob", grid.near): "may not write", submit(base, grid.near): "has no quota"}
    for other, words in refused.items():
        record = service.until(other, lambda record: record.ended)
        assert (record.status, record.rounds) == ("SUBMITREFUSED", ()) and words in record.failure

    eventually(grid.rules, lambda: service.status(name), 150)
    service.kill_worker(service.workers[0])
    service.start_worker()
    eventually(lambda: len(grid.waiting()) == 6, lambda: service.status(name), 150)
    wait_for("transferring", "transferring", "transferring")
    sources = {lfn.partition("/0000/")[2]: file for lfn, file in grid.waiting().items()}
    texts = {short: text_at(file) for short, file in sources.items()}
    assert [texts[f"out_{n}.txt"] for n in "123"] == [
        "job 1, attempt 0",
        "job 2, attempt 1",
        "job 3, attempt 0",
    ]

    # Job 1's files arrive, job 2's only in part, and the site loses one of job 3's.
    rucio.turn(
        files=[sources[short]["name"] for short in ("out_1.txt", "log/cmsRun_1.log.tar.gz", "out_2.txt")]
    )
    lost = {"scope": grid.scope, "name": sources["out_3.txt"]["name"], "state": "U"}
    rucio.call("PUT", "replicas/", {"rse": grid.temporary, "files": [lost]})
    wait_for("finished", "transferring", "failed")
    assert not service.store.require(name).ended

    service.cli("resubmit", name)
    wait_for("finished", "transferring", "transferring")
    folder = os.path.dirname(lost["name"])
    again = eventually(lambda: grid.waiting().get(f"{folder}/round1/out_3.txt"), lambda: service.status(name))
    assert text_at(again) == "job 3, attempt 1"

    eventually(lambda: rucio.turn() or service.store.require(name).ended, lambda: service.status(name), 150)
    assert service.status(name)["status"] == "COMPLETED"
    rucio.turn()
    outputs = [f"{folder}/{short}" for short in ("out_1.txt", "out_2.txt", "round1/out_3.txt")]
    logs = [f"{folder}/{'round1/' * (n == 3)}log/cmsRun_{n}.log.tar.gz" for n in (1, 2, 3)]
    rules = grid.rules()
    assert grid.locks(rules.pop(grid.transfer_rule()["name"])) == [
        (lfn, "OK") for lfn in sorted(outputs + logs)
    ]
    [(container, rule)] = rules.items()
    assert grid.locks(rule) == [(lfn, "OK") for lfn in outputs]
    left = {
        sources[short]["url"].removeprefix(site.url) for short in ("out_3.txt", "log/cmsRun_3.log.tar.gz")
    }
    assert set(site.files()) == left
    eventually(lambda: not any(grid.did(block, "status")[0]["open"] for block in grid.blocks(container)))
    assert service.cli("getoutput", name, "--dump", "--jobids", 3).stdout.split() == [outputs[2], logs[2]]

    # Rucio takes no further turn, so this one's transfer stands still.
    output = {"JobType": {"outputFiles": ["out.txt"]}, "Site": {"storageSite": grid.far}}
    stuck = service.submit(service.task(SCRIPT, **output, Data={"outLFNDirBase": base}), user=grid.user)
    eventually(lambda: "Rucio" in service.store.require(stuck).holdups.get("delivery", ""), timeout=150)
    assert "files of 1 job(s) are still on their way" in service.cli("kill", stuck, "--wait").stdout
    advice = service.cli("recover", stuck, check=2).stderr.split("`")[1].split()
    service.cli(*advice[1:])
    assert service.job_states(stuck) == {"1": "killed"} and not service.store.require(stuck).holdups
    assert not any(stuck.rpartition("_")[2] in lfn for lfn in grid.waiting())
    service.cli("resubmit", stuck)
