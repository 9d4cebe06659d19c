"""Tasks on the pool whose outputs go to a real XRootD. CMSSW's programs are stand-ins."""

import json
import shutil
import zipfile

import pytest

from tests.support.cmssw import configuration, install_release
from tests.support.pool import RealPool
from tests.support.xrootd import xrootd_site
from worker.model.request import Submitter

RELEASE, ARCH = "CMSSW_14_0_7", "el9_amd64_gcc12"
NODE = """
USER_JOB_WRAPPER =
STARTER_JOB_ENVIRONMENT = "X509_CERT_DIR=/pool/certificates BEARER_TOKEN_FILE=/pool/token"
"""


@pytest.fixture
def site():
    with xrootd_site() as site:
        yield site


@pytest.fixture
def pool(tmp_path, site):
    """Its jobs see the pool's folder, with the release and a token that is good only for /store/user/team."""
    install_release(tmp_path / "pool/cvmfs", RELEASE, ARCH)
    shutil.copytree(site.authority.ca_folder, tmp_path / "pool/certificates")
    (tmp_path / "pool/token").write_text(site.token("team"))
    pool = RealPool(tmp_path / "pool", NODE)
    yield pool
    pool.stop()


def generation(service):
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
    return task


def only_log(service, name, job):
    [attempt] = service.store.nodes(name, [0])[0][job].attempts
    with service.services.artifacts.of(name).open(attempt.result) as stored:
        return zipfile.ZipFile(stored).read("logs/job_out.txt").decode()


def test_outputs_reach_xrootd_with_a_proxy_and_with_a_token(deploy, pool, site):
    where = {"endpoints": {"T2_XX_Store": site.url}, "cms_setup": ["/pool/cvmfs/cmsset_default.sh"]}
    where["check"] = False  # it knows nothing of the nodes' token
    where["stall_s"] = 40  # a request that XRootD forgets is repeated while the test still waits
    proxy = {"plugin": "file", "proxy_file": site.proxy()}
    service = deploy({"stageout": where, "credentials": proxy, "access": {"groups": {"alice": ["/cms"]}}})
    alice = Submitter(name="alice", dn="/DC=test/CN=alice")
    shared = service.task(
        "touch empty",
        General={"requestName": "shared"},
        JobType={"outputFiles": ["empty"]},
        Data={"outLFNDirBase": "/store/user/team"},
        Site={"storageSite": "T2_XX_Store"},
    )
    by_proxy, by_token = (service.submit(task, user=alice) for task in (generation(service), shared))
    assert [service.wait(name)["status"] for name in (by_proxy, by_token)] == ["COMPLETED"] * 2

    stored = site.files()
    empty = f"/store/user/team/CRAB_PrivateMC/crab_shared/{by_token.partition(':')[0]}/0000/empty_1"
    assert stored.pop(empty) == b""
    folder = f"/store/user/alice/mc/CRAB_PrivateMC/crab_gen/{by_proxy.partition(':')[0]}/0000"
    events = {
        lfn: [json.loads(data)[f"process.{key}"][1] for key in ("source.firstEvent", "maxEvents.input")]
        for lfn, data in stored.items()
    }
    assert events == {f"{folder}/out_1.root": [1, 100], f"{folder}/out_2.root": [101, 50]}

    logs = only_log(service, by_proxy, "2"), only_log(service, by_token, "1")
    assert "403 Forbidden" in logs[0] and "with the proxy" in logs[0]
    assert "with the token" in logs[1] and "with the proxy" not in logs[1]
    assert (pool.folder / "token").read_text() not in "".join(logs)
