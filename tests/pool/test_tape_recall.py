"""From tape to COMPLETED, with a real Rucio, real workers and the real pool."""

import pytest

from plugins.data.tape.claims import Claims
from tests.support.cms_services import Block, File, cms_services, register
from tests.support.rucio.desk import AOD, days_left
from tests.support.rucio.grid import US_DISK, US_TAPE, lay_out
from tests.support.waiting import eventually
from worker.api import Submitter, task_name
from worker.settings.loading import merge
from worker.store import keys

QUICK = {
    "data": {"recall": {"tiers": ["AOD"], "interval_s": 0.5}},
    "engine": {"lease_s": 4},
    "hooks": {"retry_s": 1},
}


@pytest.mark.long
def test_a_task_goes_from_tape_to_completed_although_two_workers_die(deploy, pool, rucio):
    lay_out(rucio.root)
    with cms_services(rucio.authority.server_context(rucio.authority.server())) as cms:
        cms.blocks = [
            Block(f"{AOD}#{n}", [File(f"/store/{n}.root", {})], {US_TAPE: "AVAILABLE"}) for n in "12"
        ]
        cms.readers = [(US_DISK, "T2_US_Demo"), ("T3_XX_Local", "T3_XX_Local")]
        register(cms.blocks, rucio)
        service = deploy(merge(cms.settings(rucio), QUICK), worker=False)

        def task_file(**data):
            data = {"inputDataset": AOD, "splitting": "FileBased", "unitsPerJob": 2, **data}
            job_type = {"pluginName": "Analysis", "outputFiles": ["given.json"]}
            return service.task("cp job.json given.json", 0, JobType=job_type, Data=data)

        def submit(label, **data):
            name = task_name(rucio.user, label, 0)
            return service.submit(task_file(**data), name=name, user=Submitter(name=rucio.user))

        assert "would first wait for a recall" in service.cli("match", task_file()).stderr
        assert rucio.rules() == []

        dying = service.start_worker("tests.support.rucio.dying_worker")
        name = submit("whole")
        dying.process.wait(150)
        [rule] = rucio.rules()
        worker = service.start_worker()
        rucio.turn(files=["/store/1.root"])
        record = service.until(name, lambda record: "1 of 2" in record.note)
        shown = " ".join(service.cli("status", name).stdout.split())
        assert "TAPERECALL" in shown and f"rule {rule['id']} has 1 of 2 file(s) on disk (50%)" in shown
        assert (record.rounds, service.store.sizes([keys.WAITING]), pool.nodes(name)) == ((), [0], [])

        unwanted = submit("part", inputBlocks=["2"])
        service.until(unwanted, lambda record: record.status == "TAPERECALL")
        service.services.commands.kill(unwanted)
        assert service.wait(unwanted)["status"] == "KILLED"
        eventually(lambda: rucio.rules(scope="user.crab_tape_recall", state="U"), "the rule is suspended")

        service.kill_worker(worker)
        rucio.turn()
        service.start_worker()
        container = submit("container", inputDataset=f"{rucio.scope}:{AOD}")
        for task in (name, container):
            status = service.wait(task)
            assert (status["status"], status["warnings"]) == ("COMPLETED", []), status
            assert [node["MachineAttrGLIDEIN_CMSSite0"] for node in pool.nodes(task)] == ["T2_US_Demo"]
            service.cli("getoutput", task, "--out", service.folder / task)
            [given] = (service.folder / task).rglob("given*.json")
            assert "/store/1.root" in given.read_text() and "/store/2.root" in given.read_text()

    eventually(lambda: Claims(service.services, rucio.user).all() == [], "the ended tasks' claims are gone")
    rules = {rule["activity"]: (rule["account"], days_left(rule)) for rule in rucio.rules(scope=rucio.scope)}
    assert rules == {"Analysis TapeRecall": (rucio.user, 4), "Analysis Input": ("crab_input", 30)}
    assert [again["id"] for again in rucio.rules(scope=rucio.scope, account=rucio.user)] == [rule["id"]]
