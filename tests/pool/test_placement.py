"""Where jobs really land, and what is said of those that cannot."""

import getpass
import json
from collections import Counter
from contextlib import closing

import pytest

from tests.support.placing import placed, request_with, slot
from tests.support.service import EXAMPLES
from tests.support.slots import advertise, counted_query, empty_collector, whole_shapes
from worker.model.base import replace
from worker.services import Services
from worker.settings.sites import SiteSettings
from worker.sites.matcher import groups_of
from worker.sites.slots import FEW
from worker.sites.survey import survey
from worker.stack.slots import LOCAL_SITES


def landed(pool, name):
    """Return the site of each job, as the schedd recorded it from the slot."""
    slots = {f"slot{number}": site.name for number, site in enumerate(LOCAL_SITES, 1)}
    return {ad["CRAB_Id"]: slots[ad["LastRemoteHost"].partition("_")[0]] for ad in pool.nodes(name)}


def test_jobs_land_where_they_should_and_match_says_so_beforehand(deploy, pool):
    service = deploy({"sites": {"accounting_groups": {"highprio": [getpass.getuser()]}}})
    gpu = {"requireAccelerator": True}
    wishes = {
        "T2_XX_Small": {"JobType": {"scramArch": "slc7_amd64_gcc10"}, "Site": {"blacklist": ["T3_*"]}},
        "T2_US_Demo": {"Site": {"whitelist": ["*_US_*"], "blacklist": ["T2_*"]}},
        "T3_XX_Local": {"JobType": {"numCores": 5, "maxMemoryMB": 11000}},
        "T2_XX_Gpu": {"Site": gpu | {"acceleratorParams": {"GPUMemoryMB": 16000, "GPURuntime": "12.4"}}},
    }
    files = {site: service.task(jobs=2, **sections) for site, sections in wishes.items()}
    names = {site: service.submit(file) for site, file in files.items()}
    for site, file in files.items():
        answer = json.loads(service.cli("match", file, "--json").stdout)
        [group] = answer["groups"]
        assert answer["live"]
        assert [(s["site"], s["slots"]) for s in group["sites"] if s["fits"]] == [(site, 1)]
    for site, name in names.items():
        assert service.wait(name)["status"] == "COMPLETED"
        assert landed(pool, name) == {"1": site, "2": site}
    ad = pool.nodes(names["T2_XX_Gpu"])[0]
    assert (ad["AssignedGPUs"], ad["AcctGroup"], ad["DESIRED_GPUMemoryMB"]) == (
        "GPU-pretend",
        "highprio",
        16000,
    )
    assert any(
        "whitelist, which wins: T2_US_Demo" in w for w in service.status(names["T2_US_Demo"])["warnings"]
    )


def test_a_parametric_task_runs_and_returns_its_output_sandboxes(deploy, pool, tmp_path):
    service = deploy()
    (tmp_path / "needs.jdl").write_text(
        """Executable = true; MaxRAM = 200; CPUTime = 600; Tags = %(Tags)s; Site = %(Site)s;
        Platform = %(Platform)s; MaxNumberOfProcessors = %(Most)s; BannedSites = T1_XX_Tape;
        WholeNode = %(Whole)s;
        Parameters.Tags     = {SSD, {},  {},          20GB, GPU, {}};
        Parameters.Platform = {{},  EL6, {},          {},   {},  {}};
        Parameters.Site     = {ANY, ANY, T2_XX_Small, ANY,  ANY, ANY};
        Parameters.Most     = {1,   1,   8,           2,    1,   1};
        Parameters.Whole    = {no,  no,  no,          no,   no,  yes};"""
    )
    scan, needs = service.submit(EXAMPLES / "parametric/scan.jdl"), service.submit(tmp_path / "needs.jdl")
    assert [service.wait(name)["status"] for name in (scan, needs)] == ["COMPLETED"] * 2

    service.cli("getoutput", scan, "--out", tmp_path / "out")
    for job_id, channel, mass in (("1", "ee", 90), ("2", "mumu", 125), ("3", "tautau", 160)):
        folder = tmp_path / "out" / job_id
        assert {path.name for path in folder.iterdir()} == {f"{channel}.log", f"peak_{channel}.json"}
        assert json.loads((folder / f"peak_{channel}.json").read_text())["mean"] == pytest.approx(mass, abs=1)
    [dag] = pool.dags(scan)
    nodes = sorted(
        (n["CRAB_Id"], n["RequestMemory"], n["JobPrio"], n["DAGManJobId"]) for n in pool.nodes(scan)
    )
    assert nodes == [(*asked, dag["ClusterId"]) for asked in (("1", 500, 1), ("2", 500, 1), ("3", 2400, 5))]

    assert landed(pool, needs) == {
        "1": "T2_US_Demo",
        "2": "T3_XX_Local",
        "3": "T2_XX_Small",
        "4": "T3_XX_Local",
        "5": "T2_XX_Gpu",
        "6": "T3_XX_Local",
    }
    got = {ad["CRAB_Id"]: (ad["CpusProvisioned"], ad.get("AssignedGPUs")) for ad in pool.nodes(needs)}
    assert [got[job_id] for job_id in "3456"] == [(1, None), (2, None), (1, "GPU-pretend"), (8, None)]


def test_a_misfit_is_explained_before_a_schedd_hears_of_it_in_every_round(deploy, pool):
    service = deploy()
    small = {"whitelist": ["T2_XX_Small"]}
    file = service.task(JobType={"maxMemoryMB": 4000, "numCores": 2}, Site=small)
    reason = "asks for 4000 MB; the largest slot at T2_XX_Small has 3000"
    name, failing = service.submit(file), service.submit(service.task("exit 7", Site=small))
    assert reason in service.cli("match", file, check=2).stdout
    status = service.wait(name)
    assert (status["status"], pool.dags(name)) == ("SUBMITREFUSED", [])
    assert reason in status["failure"]

    assert service.wait(failing)["status"] == "FAILED"
    service.cli("resubmit", failing, "--maxmemory", "4000", check=None)
    service.until(failing, lambda record: record.ended and len(record.rounds) == 2)
    assert reason in service.cli("status", failing, check=None).stdout
    assert len(pool.dags(failing)) == 1


@pytest.mark.long
def test_jobs_that_we_warned_of_do_stay_idle_and_status_says_why(deploy, pool):
    """Not being told that the pool is the local one, the service cannot be sure, and so submits."""
    sites = {"local_pool": False, "explain_idle_after_s": 5, "explain_interval_s": 1}
    service = deploy({"sites": sites})
    small, capable = {"whitelist": ["T2_XX_Small"]}, {"GPUMinimumCapability": "9.0"}
    misfits = {
        "asks for operating system version 9; the nearest slot at T2_XX_Small has 7,8": {
            "JobType": {"scramArch": "el9_amd64_gcc12"},
            "Site": small,
        },
        "asks for 1441 minutes; the nearest slot at T2_XX_Small offers 1440 minutes": {
            "JobType": {"maxJobRuntimeMin": 1441},
            "Site": small,
        },
        "asks for a GPU with Capability >= 9.0; the nearest slot at T2_XX_Gpu has Capability 8.0": {
            "Site": {"requireAccelerator": True, "acceleratorParams": capable}
        },
    }
    names = {reason: service.submit(service.task(**sections)) for reason, sections in misfits.items()}
    for reason, name in names.items():
        record = service.until(name, lambda record: record.idle_reason)
        assert reason in record.idle_reason
        assert any(reason in warning for warning in record.warnings)
    # A later job that fits has been through the negotiator, so these have had their chance.
    assert service.wait(service.submit(service.task(Site=small)))["status"] == "COMPLETED"
    for name in names.values():
        assert [(ad["JobStatus"], ad["NumJobStarts"]) for ad in pool.nodes(name)] == [(1, 0)]
    assert record.idle_reason.splitlines()[1].strip() in service.cli("status", name).stdout
    service.cli("kill", name)
    service.until(name, lambda record: record.ended and not record.idle_reason)


def test_a_collector_that_fails_is_left_alone_and_refuses_nothing(tmp_path, redis_url):
    with empty_collector(tmp_path) as (pool, settings):
        services = Services(
            replace(settings, redis_url=redis_url, sites=SiteSettings(descriptions_complete=True))
        )
        groups = groups_of(placed(None, services.settings).profiles, request_with())
        with closing(services.condor):
            services.condor.with_collector(advertise, [repr(slot())])
            assert survey(services, groups).is_complete
            pool.stop()
            assert not survey(services, groups).outage
            stale = survey(services, groups, anew=True)
            assert "did not answer" in stale.outage
            assert stale.fits_somewhere(groups[0]) and not stale.is_complete
        services.condor = None  # Asking again would now raise.
        assert survey(services, groups, anew=True).outage == stale.outage


def test_a_large_pool_gives_the_same_shapes_as_if_every_ad_were_fetched_whole(tmp_path):
    picky = 'RequestMemory <= Memory && Closed =!= true && ProjectName =!= "a b"'
    kinds = [
        {"start": picky},
        {"start": picky, "Closed": "true"},
        {"start": picky, "Closed": "Drained", "Drained": "true"},
        {"start": picky, "memory": 4000},
        {"start": "RequestCpus > 1"},
        {"start": 'regexp("\\\\d", "a1")'},
        {"start": picky, "TotalSlotCpus": None, "TotalSlotMemory": None, "cores": 2},
        {"TotalSlotGPUs": 1, "AvailableGPUs": "{GPUs_GPU_a}", "GPUs_GPU_a": "[Capability = 7.5]"},
        {"DynamicSlot": "true"},
    ]
    ads = [repr(slot(site, **kind)) for site in ("T2_XX_A", "T2_XX_B", None) for kind in kinds] * (FEW // 4)
    with empty_collector(tmp_path) as (_, settings), closing(Services(settings).condor) as gateway:
        gateway.with_collector(advertise, ads)
        (shapes, fetched_whole), whole = (
            gateway.with_collector(counted_query),
            gateway.with_collector(whole_shapes),
        )
    assert sum(shape.slots for shape in whole) == len(ads) * 8 // 9
    assert fetched_whole < len(ads) // 2
    assert totals(shapes) == totals(whole)


def totals(shapes):
    counts = Counter()
    for shape in shapes:
        counts[shape.ad] += shape.slots
    return counts
