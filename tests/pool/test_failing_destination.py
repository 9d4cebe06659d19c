"""A storage site that takes no files, and what the schedd's history tells CMS's monitoring of the jobs."""

import pytest

from tests.support.gate import Gate
from tests.support.waiting import eventually
from tests.support.webdav import stored_files, webdav_server

LATER_JOBS_STAY_IDLE = "requirements = isUndefined(QDate) || CRAB_Attempt > 0 || int(CRAB_Id) < 5"


def test_a_failing_destination_stops_new_jobs_until_a_resubmit(deploy, pool, tmp_path):
    answers = {"out_2": "400 Bad Request"} | dict.fromkeys(("out_3", "out_4"), "507 Insufficient Storage")

    def refuse(environ):
        return next(((status, []) for file, status in answers.items() if file in environ["PATH_INFO"]), None)

    with webdav_server(tmp_path / "site", meddle=refuse) as url:
        stageout = {"endpoints": {"T2_XX_Store": url}, "failure_limit": 2}
        three_at_a_time = {"environment": {"_CONDOR_DAGMAN_MAX_JOBS_SUBMITTED": "3"}}
        service = deploy({"stageout": stageout, "jobs": {"retry_delay_s": 3000}, "schedds": three_at_a_time})
        gate, full = Gate(pool), Gate(pool)
        task = service.task(
            f"if [ $CRAB_Retry = 0 ]; then {gate.before(1)}{full.before(3)} fi; echo $1 >out",
            jobs=7,
            JobType={"outputFiles": ["out"]},
            Site={"storageSite": "T2_XX_Store"},
            Debug={"extraJDL": [LATER_JOBS_STAY_IDLE]},
        )
        name = service.submit(task)
        waiting = {"running": 2, "cooloff": 1, "failed": 1, "idle": 1, "unsubmitted": 2}
        service.until(name, lambda record: record.counts == waiting)
        full.open()
        record = service.until(name, lambda record: record.counts == {"running": 1, "failed": 6})
        assert "2 jobs in a row could not be stored" in record.warnings[-1]
        gate.open()
        status = service.wait(name)
        assert (status["status"], status["counts"]) == ("FAILED", {"finished": 1, "failed": 6})
        assert {ad["CRAB_Id"] for ad in pool.nodes(name) if ad.get("JobStartDate")} == set("1234")
        assert "It was not started, because" in service.cli("status", name).stdout

        answers.clear()
        service.cli("resubmit", name, "--wait")
    assert sorted(map(int, stored_files(tmp_path / "site").values())) == [1, 2, 3, 4, 5, 6, 7]

    jobs = f'CRAB_ReqName == "{name}" && CRAB_DAGType == "Job"'
    eventually(lambda: not pool.queue(jobs, ["ClusterId"]))
    ads = {(ad["CRAB_Id"], ad["CRAB_Retry"]): ad for ad in pool.history(jobs)}
    firsts = [ads[job_id, 0] for job_id in "123"]
    assert [ad["CRAB_PostJobStatus"] for ad in firsts] == ["FINISHED", "COOLOFF", "FAILED"]
    assert all(ad["CRAB_PostJobLastUpdate"] >= ad["JobStartDate"] for ad in firsts)
    assert (ads["2", 1]["CRAB_PostJobStatus"], ads["2", 1]["CRAB_DataBlock"]) == ("FINISHED", "MCFakeBlock")
    assert all(ad["PostJobPrio2"] == retry for (_, retry), ad in ads.items())


@pytest.mark.long
def test_automatic_splitting_goes_on_once_its_destination_is_mended(deploy, tmp_path):
    full = [("507 Insufficient Storage", [])]
    with webdav_server(tmp_path / "site", meddle=lambda _: next(iter(full), None)) as url:
        stageout = {"endpoints": {"T2_XX_Store": url}, "failure_limit": 1, "check": False}
        service = deploy({"stageout": stageout, "data": {"automatic": {"probes": 1}}})
        task = service.task(
            "echo $1 >out",
            JobType={"pluginName": "Analysis", "outputFiles": ["out"]},
            Data={"catalog": "files.json", "splitting": "Automatic", "unitsPerJob": 180, "totalUnits": -1},
            Site={"storageSite": "T2_XX_Store"},
        )
        task.with_name("files.json").write_text(
            '[{"lfn": "/store/a.root", "events": 1, "lumis": {"1": [1]}}]'
        )
        name = service.submit(task)
        assert service.wait(name)["status"] == "FAILED"
        assert any("stopped starting jobs" in text for text in service.store.get(name).warnings)
        full.clear()
        service.cli("resubmit", name, "--wait")
        assert not any("stopped starting jobs" in text for text in service.store.get(name).warnings)
    assert [text.strip() for text in stored_files(tmp_path / "site").values()] == [b"1-1"]
