"""Matches 10,000 jobs with 50,000 slot ads, grouped and in a plain loop: python -m tests.bench.matching."""

import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from importlib import import_module
from pathlib import Path

import classad2

from tests.support.slots import Watched, advertise, empty_collector
from worker.cli.match_report import outcomes
from worker.model.jobs import JobSpec, Node, Resources
from worker.model.request import Payload, Submitter, TaskRequest
from worker.services import Services
from worker.settings import Settings
from worker.settings.sites import SiteSettings
from worker.sites.job_ad import job_ad
from worker.sites.matcher import Offers, groups_of, wanted_attributes
from worker.sites.profiles import Placer
from worker.sites.slots import query_shapes
from worker.stack.slots import START

JOBS = 10_000
SLOTS = 50_000
LOCATIONS = 20
SITES = tuple(f"T2_XX_Site{number:02}" for number in range(60))
SIZES = ((8, 16_000), (8, 20_000), (4, 8000), (1, 2500), (16, 40_000))
PLAIN_JOBS = 3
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


def slot_ads(*, busy: bool) -> Iterator[str]:
    """Partitionable slots with the local pool's policy. No two have the same disk or end of life."""
    chance = random.Random(1)
    kinds = [
        (site, *size, chance.choice(["7,8", "8,9", "9"]), chance.choice([1200, 2880, 2880]))
        for site in SITES
        for size in chance.sample(SIZES, 3)
    ]
    for _ in range(SLOTS):
        site, cores, memory, systems, minutes = chance.choice(kinds)
        disk, used = chance.randrange(10**7, 10**9), chance.randint(0, cores) * busy
        yield (
            f"""[ GLIDEIN_CMSSite = "{site}"; Arch = "X86_64"; OpSys = "LINUX"; MicroarchLevel = 3;
            OfferedOpSysMajorVers = "{systems}"; OfferedWallTimeMins = {minutes};
            TotalSlotCpus = {cores}; TotalSlotMemory = {memory}; TotalSlotDisk = {disk}; TotalSlotGPUs = 0;
            Cpus = {cores - used}; Memory = {memory - used * 2000}; Disk = {disk - used * 1000}; GPUs = 0;
            GLIDEIN_ToDie = {4_000_000_000 + chance.randrange(10**6)}; PartitionableSlot = true;
            START = {START} && time() < GLIDEIN_ToDie; WithinResourceLimits = {WITHIN_LIMITS};
            Requirements = START && WithinResourceLimits ]"""
        )


def fill(collector) -> None:
    advertise(collector, slot_ads(busy=True))


def task() -> tuple[list[JobSpec], dict[str, Node]]:
    """Data at 20 sets of sites; every tenth job has come back with more memory."""
    chance = random.Random(2)
    locations = [tuple(sorted(chance.sample(SITES, 6))) for _ in range(LOCATIONS)]
    jobs = [JobSpec(id=str(number + 1), sites=chance.choice(locations)) for number in range(JOBS)]
    asked = [Node(asked=Resources(memory_mb=3000 if number == 0 else 2000)) for number in range(10)]
    return jobs, {job.id: asked[number % 10] for number, job in enumerate(jobs)}


def grouped(collector):
    """Runs in the gateway's helper. Returns the time of matching, that of the queries, and the results."""
    jobs, nodes = task()
    timed = Watched(collector)
    started = time.perf_counter()
    profiles = Placer(Services(SETTINGS, offline=True), REQUEST, ()).place(jobs, nodes).profiles
    groups = groups_of(profiles, REQUEST)
    shapes = query_shapes(timed, wanted_attributes(groups))
    found = outcomes(groups, Offers(SETTINGS, shapes))
    return time.perf_counter() - started - timed.seconds, timed.seconds, profiles, shapes, found


def plain_loop(profiles, found) -> float:
    """It gets the same slots while they are empty, so that both ways must count the same."""
    ads = [classad2.ClassAd(text) for text in slot_ads(busy=False)]
    seconds = 0.0
    for profile in profiles[:PLAIN_JOBS]:
        job_id, ad = profile.job_ids[0], job_ad(profile.commands, REQUEST)
        started = time.perf_counter()
        count = sum(ad.symmetricMatch(slot) for slot in ads)
        seconds += time.perf_counter() - started
        ours = sum(v.slots for outcome in found if job_id in outcome.job_ids for v in outcome.verdicts)
        assert count == ours > 0, f"job {job_id} fits {count} slots, but the matcher counted {ours}"
    return seconds * JOBS / PLAIN_JOBS


def main() -> None:
    # The helper finds functions by their module's name, which here would be __main__.
    this = import_module("tests.bench.matching")
    with (
        tempfile.TemporaryDirectory() as folder,
        empty_collector(Path(folder)) as (_, settings),
        closing(Services(settings).condor) as gateway,
    ):
        gateway.with_collector(this.fill)
        runs = sorted((gateway.with_collector(this.grouped) for _ in range(RUNS)), key=lambda run: run[0])
    seconds, query_s, profiles, shapes, found = runs[RUNS // 2]
    plain_s = plain_loop(profiles, found)
    print(f"{JOBS:,} jobs in {len(profiles)} groups; {SLOTS:,} slots in {len(shapes)} shapes")
    print(f"grouped, with every reason {seconds:9.2f} s  (median of {RUNS})")
    print(
        f"plain loop, yes or no      {plain_s:9.0f} s  (scaled up from {PLAIN_JOBS} jobs; the counts agree)"
    )
    print(f"fetching the ads           {query_s:9.2f} s  (in neither of the above)")
    verdict = "met" if seconds < TARGET_S else "MISSED"
    print(f"ratio {plain_s / seconds:,.0f}; the target of {TARGET_S} s is {verdict}")


if __name__ == "__main__":
    main()
