"""Groups a round's jobs into packs, each of which is one DAG node, and writes their files."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from actions.dag import names
from worker.api import JobSpec, Nodes, Settings, dump
from worker.model.run_time import time_limit
from worker.sites.profiles import Profile, pack_results_mb
from worker.store.bundle import Member

Packs = Mapping[str, Sequence[JobSpec]]
"""By the id of each pack's first job."""


def packs_of(jobs: Sequence[JobSpec], profiles: Sequence[Profile]) -> Packs:
    """The jobs of a pack ask for the same, and have the same number of retries."""
    packed = [profile for profile in profiles if profile.per_slot > 1]
    specs = {job.id: job for job in jobs} if packed else {}
    packs = {}
    for profile in packed:
        for _, group in groupby((specs[job_id] for job_id in profile.job_ids), lambda job: job.retries):
            alike = list(group)
            for start in range(0, len(alike), profile.per_slot):
                packs[alike[start].id] = alike[start : start + profile.per_slot]
    return packs


def pack_files(
    packs: Packs, nodes: Nodes, earlier: Mapping[str, int], settings: Settings
) -> Iterator[Member]:
    # Each line ends with a space, so that a search for "<id> " finds a pack of one job too.
    lines = ("".join(f"{job.id} " for job in jobs) + "\n" for jobs in packs.values())
    yield names.PACKS, "".join(lines).encode()
    for pack, jobs in packs.items():
        asked = nodes[pack].asked
        minutes = time_limit(asked.runtime_min)
        limits = {
            "memory_mb": asked.memory_mb,
            "minutes": minutes,
            "seconds": minutes and minutes * settings.jobs.seconds_per_minute,
            "results_mb": pack_results_mb(len(jobs), settings),
        }
        own = {job.id: earlier[job.id] for job in jobs if earlier.get(job.id)}
        yield names.pack(pack), dump({"jobs": jobs, "earlier": own, "limits": limits})
