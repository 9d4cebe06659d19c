"""A CMSSW task on the pool, with stand-in programs, whose outputs go to a real WebDAV server."""

import json

import pytest

from tests.support.cmssw import configuration, install_release
from tests.support.pool import RealPool
from tests.support.webdav import stored_files, webdav_server

RELEASE, ARCH = "CMSSW_14_0_7", "el9_amd64_gcc12"


@pytest.fixture
def pool(tmp_path):
    """Its jobs see the pool's folder, where the release is."""
    install_release(tmp_path / "pool/cvmfs", RELEASE, ARCH)
    pool = RealPool(tmp_path / "pool", "\nUSER_JOB_WRAPPER =\n")
    yield pool
    pool.stop()


def test_outputs_reach_the_site_and_a_failed_transfer_costs_an_attempt(deploy, tmp_path):
    refusals = [("503 Service Unavailable", [])]

    def meddle(environ):
        if environ["REQUEST_METHOD"] == "PUT" and environ["PATH_INFO"].endswith("out_2.root") and refusals:
            return refusals.pop()

    with webdav_server(tmp_path / "disk", meddle=meddle) as url:
        where = {"endpoints": {"T2_XX_Store": url}, "cms_setup": ["/pool/cvmfs/cmsset_default.sh"]}
        service = deploy({"stageout": where})
        files = {**configuration(), "PSet.py": b""}
        task = service.task(
            General={"requestName": "gen"},
            JobType={
                "scriptExe": None,
                "cmsswRelease": RELEASE,
                "scramArch": ARCH,
                "inputFiles": list(files),
                "outputFiles": ["out.root"],
            },
            Data={"unitsPerJob": 100, "totalUnits": 150, "outLFNDirBase": "/store/user/alice/mc"},
            Site={"storageSite": "T2_XX_Store"},
        )
        for file, content in files.items():
            (task.parent / file).write_bytes(content)
        name = service.submit(task)
        assert service.wait(name)["status"] == "COMPLETED"

    folder = f"/store/user/alice/mc/CRAB_PrivateMC/crab_gen/{name.partition(':')[0]}/0000"
    events = {
        lfn: [json.loads(data)[f"process.{key}"][1] for key in ("source.firstEvent", "maxEvents.input")]
        for lfn, data in stored_files(tmp_path / "disk").items()
    }
    assert events == {f"{folder}/out_1.root": [1, 100], f"{folder}/out_2.root": [101, 50]}
    nodes = service.store.nodes(name, [0])[0]
    assert {job: [attempt.exit_code for attempt in node.attempts] for job, node in nodes.items()} == {
        "1": [0],
        "2": [60307, 0],
    }
