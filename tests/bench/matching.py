"""Matches 10,000 jobs with 50,000 slot ads, grouped and in a plain loop: python -m tests.bench.matching."""

import random
import time

import classad2

from worker.matching.job_ad import job_ad
from worker.matching.matcher import Offers, groups_of
from worker.matching.report import outcomes
from worker.matching.shapes import shapes_of
from worker.model.jobs import JobSpec, Node, Resources
from worker.model.request import Payload, Submitter, TaskRequest
from worker.placement import Placer
from worker.services import Services
from worker.settings import Settings
from worker.settings.sites import SiteSettings
from worker.stack.slots import START

JOBS = 10_000
SLOTS = 50_000
LOCATIONS = 20
SITES = tuple(f"T2_XX_Site{number:02}" for number in range(60))
SIZES = ((8, 16_000), (8, 20_000), (4, 8000), (1, 2500), (16, 40_000))
PLAIN_JOBS = 5
RUNS = 3
TARGET_S = 1

SETTINGS = Settings(collector="collector.invalid", sites=SiteSettings(names=SITES))
REQUEST = TaskRequest(
    name="bench", user=Submitter(name="tester"), payload=Payload(scram_arch="el8_amd64_gcc12")
)
WITHIN_LIMITS = (
    "MY.Cpus > 0 && TARGET.RequestCpus <= MY.Cpus && MY.Memory > 0 && TARGET.RequestMemory <= MY.Memory "
    "&& MY.Disk > 0 && TARGET.RequestDisk <= MY.Disk "
    "&& (TARGET.RequestGPUs is undefined || MY.GPUs >= TARGET.RequestGPUs)"
)


def slot_ads(*, busy: bool) -> list:
    """Partitionable slots as the collector returns them. No two have the same disk or end of life."""
    chance = random.Random(1)
    kinds = [
        (site, *size, chance.choice(["7,8", "8,9", "9"]), chance.choice([1200, 2880, 2880]))
        for site in SITES
        for size in chance.sample(SIZES, 3)
    ]
    ads = []
    for _ in range(SLOTS):
        site, cores, memory, systems, minutes = chance.choice(kinds)
        disk, used = chance.randrange(10**7, 10**9), chance.randint(0, cores) * busy
        ads.append(
            classad2.ClassAd(
                f"""[ GLIDEIN_CMSSite = "{site}"; Arch = "X86_64"; OpSys = "LINUX"; MicroarchLevel = 3;
                OfferedOpSysMajorVers = "{systems}"; OfferedWallTimeMins = {minutes};
                TotalSlotCpus = {cores}; TotalSlotMemory = {memory}; TotalSlotDisk = {disk};
                Cpus = {cores - used}; Memory = {memory - used * 2000}; Disk = {disk - used * 1000}; GPUs = 0;
                TotalSlotGPUs = 0; AvailableGPUs = {{}};
                GLIDEIN_ToDie = {1_800_000_000 + chance.randrange(10**6)};
                START = {START}; WithinResourceLimits = {WITHIN_LIMITS};
                Requirements = START && WithinResourceLimits ]"""
            )
        )
    return ads


def task() -> tuple[list[JobSpec], dict[str, Node]]:
    """Data at 20 sets of sites; every tenth job has come back with more memory."""
    chance = random.Random(2)
    locations = [tuple(sorted(chance.sample(SITES, 6))) for _ in range(LOCATIONS)]
    jobs = [JobSpec(id=str(number + 1), sites=chance.choice(locations)) for number in range(JOBS)]
    asked = [Node(asked=Resources(memory_mb=3000 if number == 0 else 2000)) for number in range(10)]
    return jobs, {job.id: asked[number % 10] for number, job in enumerate(jobs)}


def grouped(jobs, nodes, ads):
    started = time.perf_counter()
    profiles = Placer(Services(SETTINGS, offline=True), REQUEST, ()).place(jobs, nodes).profiles
    shapes = shapes_of(ads)
    shaped = time.perf_counter()
    found = outcomes(groups_of(profiles, REQUEST), Offers(SETTINGS, shapes))
    ended = time.perf_counter()
    return ended - started, shaped - started, profiles, shapes, found


def main() -> None:
    jobs, nodes = task()
    runs = sorted((grouped(jobs, nodes, slot_ads(busy=True)) for _ in range(RUNS)), key=lambda run: run[0])
    seconds, grouping_s, profiles, shapes, found = runs[RUNS // 2]

    # The plain loop gets the same slots while they are empty, so that both must count the same.
    ads = slot_ads(busy=False)
    plain_s = 0.0
    for job in jobs[:PLAIN_JOBS]:
        ad = job_ad(next(p for p in profiles if job.id in p.job_ids).commands, REQUEST)
        started = time.perf_counter()
        count = sum(ad.symmetricMatch(slot) for slot in ads)
        plain_s += (time.perf_counter() - started) * JOBS / PLAIN_JOBS
        ours = sum(v.slots for outcome in found if job.id in outcome.job_ids for v in outcome.verdicts)
        assert count == ours > 0, f"job {job.id} fits {count} slots, but the matcher counted {ours}"

    print(f"{JOBS:,} jobs in {len(profiles)} groups; {SLOTS:,} slots in {len(shapes)} shapes")
    print(
        f"grouped, with every reason  {seconds:8.2f} s  (median of {RUNS}; {grouping_s:.2f} s of it grouping)"
    )
    print(
        f"plain loop, yes or no       {plain_s:8.0f} s  (scaled up from {PLAIN_JOBS} jobs; the counts agree)"
    )
    verdict = "met" if seconds < TARGET_S else "MISSED"
    print(f"ratio {plain_s / seconds:,.0f}; the target of {TARGET_S} s is {verdict}")


if __name__ == "__main__":
    main()
