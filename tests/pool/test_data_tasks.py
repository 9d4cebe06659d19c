"""Datasets on the real pool, judged by what the jobs wrote."""

import json
import shutil
import tomllib

import pytest

from tests.support.cms_services import Block, File, Reply, cms_services, register
from tests.support.cmsenv import write_files
from tests.support.datasets import entry, expanded
from tests.support.service import EXAMPLES


def lumis_read(service, name):
    """Return every lumi in the jobs' outputs, with any repeats."""
    out = service.folder / name
    service.cli("getoutput", name, "--out", out)
    outputs = out.rglob("lumis_*.json")
    return sorted(tuple(lumi) for path in outputs for lumi in json.loads(path.read_text())["lumis"])


def masks(service, name):
    """Return the processed and the missing lumis, as `report` writes them."""
    out = service.folder / "report"
    printed = json.loads(service.cli("report", name, "--out", out, "--json").stdout)
    written = [json.loads((out / f"{kind}Lumis.json").read_text()) for kind in ("processed", "missing")]
    assert written == [printed["processed"], printed["missing"]]
    return written


@pytest.mark.long
def test_the_examples_process_each_selected_lumi_once(deploy, pool, tmp_path):
    service = deploy(tomllib.loads((EXAMPLES / "automatic/settings.toml").read_text()))
    crashing = shutil.copytree(EXAMPLES / "automatic", tmp_path / "crashing")
    with (crashing / "analyse.py").open("a") as script:
        script.write('raise SystemExit(job["id"] in ("0-1", "1"))\n')
    (crashing / "task.toml").write_text(
        (crashing / "task.toml").read_text().replace('"automatic"', '"crash"')
    )
    folders = (EXAMPLES / "lumi_based", EXAMPLES / "automatic", crashing)
    by_lumi, automatic, crashed = (service.submit(folder / "task.toml") for folder in folders)

    certified = json.loads((EXAMPLES / "lumi_based/certified.json").read_text())
    everything = {str(run): [[1, 40]] for run in (380001, 380002, 380003)}
    for name, wanted in ((by_lumi, certified), (automatic, everything), (crashed, everything)):
        status = service.wait(name)
        assert status["status"] == "COMPLETED", status
        assert lumis_read(service, name) == expanded(wanted)
        assert masks(service, name) == [wanted, {}]

    assert service.job_states(by_lumi) == dict.fromkeys("1234", "finished")
    assert {node["CRAB_DataBlock"] for node in pool.nodes(by_lumi)} == {"/Example/Run2024A-v1/MINIAOD#1"}
    assert [round_.stage for round_ in service.store.get(automatic).rounds] == ["probe", "processing", "tail"]
    assert set(service.job_states(automatic).values()) == {"finished"}
    assert service.store.get(crashed).excused == ("0-1", "1")
    text = service.cli("report", by_lumi, "--out", tmp_path).stdout
    assert "Processed lumis:  36\nMissing lumis:    0\n" in text
    assert "no task" in service.cli("report", "unknown", check=2).stderr


def test_input_that_no_job_can_read_refuses_the_task_or_is_listed_as_missing(deploy, tmp_path):
    files = [entry("/store/a", [1], parents=["/store/p"]), entry("/store/orphan", [2])]
    files += [entry("/store/nowhere", [3], parents=["/store/p"], sites=[]), entry("/store/masked", [4])]
    write_files(tmp_path, {"catalog.json": json.dumps(files), "mask.json": '{"1": [[1, 3]]}'})
    service = deploy()
    script = EXAMPLES / "lumi_based/list_lumis.py"
    job_type = {"pluginName": "Analysis", "inputFiles": [str(script)], "outputFiles": ["lumis.json"]}
    data = {"catalog": str(tmp_path / "catalog.json"), "lumiMask": str(tmp_path / "mask.json")}
    data |= {"splitting": "LumiBased", "useParent": True}
    whole, part = (
        service.submit(service.task("python3 list_lumis.py", 0, JobType=job_type, Data=data | more))
        for more in ({}, {"partialDataset": True})
    )
    assert service.wait(whole)["status"] == "SUBMITREFUSED"
    assert "/store/orphan" in service.store.get(whole).failure
    service.wait(part)
    assert lumis_read(service, part) == [(1, 1)]
    assert masks(service, part) == [{"1": [[1, 1]]}, {"1": [[2, 3]]}]
    assert (service.folder / "report/missingFiles.txt").read_text() == "/store/nowhere\n/store/orphan\n"


def test_the_missing_lumis_of_a_dbs_task_are_the_mask_of_one_that_does_the_rest(deploy, rucio, tmp_path):
    authority = rucio.authority
    files = [File(f"/store/{n}.root", {7: [2 * n + 1, 2 * n + 2]}) for n in range(2)]
    shutil.copy(EXAMPLES / "lumi_based/list_lumis.py", tmp_path)
    with cms_services(authority.server_context(authority.server())) as cms:
        cms.blocks = [Block("/Muon/Run2024A-v1/MINIAOD#1", files, {"T2_US_Demo_Disk": "AVAILABLE"})]
        cms.readers = [("T2_US_Demo_Disk", "T2_US_Demo"), ("T3_XX_Local", "T3_XX_Local")]
        cms.faults["filelumis"] = [Reply(status=500)]
        register(cms.blocks, rucio)
        service = deploy(cms.settings(rucio))

        def run(script, **data):
            inputs = [str(tmp_path / "list_lumis.py")]
            job_type = {"pluginName": "Analysis", "inputFiles": inputs, "outputFiles": ["lumis.json"]}
            data |= {"inputDataset": "/Muon/Run2024A-v1/MINIAOD", "splitting": "LumiBased", "unitsPerJob": 3}
            name = service.submit(service.task(script, 0, JobType=job_type, Data=data))
            return name, service.wait(name)

        first, status = run('[ "$1" = 2 ] && exit 42; python3 list_lumis.py')
        assert [(job["state"], job["site"]) for job in status["jobs"]] == [
            ("finished", "T2_US_Demo"),
            ("failed", "T2_US_Demo"),
        ]
        assert masks(service, first) == [{"7": [[1, 3]]}, {"7": [[4, 4]]}]
        assert (service.folder / "report/missingFiles.txt").read_text() == "/store/1.root\n"
        rest, status = run("python3 list_lumis.py", lumiMask=str(service.folder / "report/missingLumis.json"))
    assert status["status"] == "COMPLETED"
    assert lumis_read(service, first) + lumis_read(service, rest) == expanded({7: [(1, 4)]})
