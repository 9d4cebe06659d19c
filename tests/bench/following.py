"""Bytes moved to take in one ended job, early and late in a small and a large round.

Engine, Redis, the POST script and its journal are real. The schedd is the model of tests/histories, since
a real one cannot end exactly one job between two polls.
"""

import statistics
from pathlib import Path

from tests.bench.table import at_most, row
from tests.histories.__main__ import own_redis
from tests.histories.world import World
from worker.api import JobState

SAMPLES = 110
"""About as many jobs as fill a file of the journal, of which the newest is fetched whole."""
TARGET_KB = 100


class Meter:
    def __init__(self, world):
        self._world, self._fetched = world, 0
        self._schedd = world.schedds["north"]
        self._fetch, self._schedd.on_fetch = self._schedd.on_fetch, self._counted_fetch

    def _counted_fetch(self, constraint, files, folder):
        self._fetch(constraint, files, folder)
        self._fetched += sum(file.stat().st_size for file in Path(folder).iterdir())

    def _redis_traffic(self):
        stats = self._world.redis.info("stats")
        return stats["total_net_input_bytes"] + stats["total_net_output_bytes"]

    def end(self, jobs):
        """Return the kB that the service moves for them: from the spool, and to and from Redis."""
        world = self._world
        for node in jobs:
            node.job.end()
            for moves in (node.moves, node.job.moves):
                for move in moves():
                    move()
        finished = self._finished() + len(jobs)
        self._fetched = 0
        before = self._redis_traffic()
        asking = self._redis_traffic() - before
        world.recur("LookAtSchedds")
        world.recur("CollectResults")
        moved = self._fetched + self._redis_traffic() - before - 2 * asking
        while self._finished() < finished or self._record().files_on_their_way:
            assert len(jobs) > 1, "one poll and one collection were not enough"
            world.recur("LookAtSchedds")
            world.recur("CollectResults")
        return moved / 1000

    def _record(self):
        return self._world.service.worker.store.get(*self._world.ledger.tasks)

    def _finished(self):
        return self._record().counts.get(JobState.FINISHED, 0)


def costs(server, size):
    """Return the kB for single jobs at the start of a round, and at its end."""
    world = World(server)
    try:
        world.submit(["slow-ok"] * size, "north")
        for _ in range(2):
            world.work(30)
        nodes, meter, each = world.dags[0].nodes, Meter(world), min(SAMPLES, size // 2 - 1)
        early = [meter.end([node]) for node in nodes[:each]]
        meter.end(nodes[each : -each - 1])
        return early, [meter.end([node]) for node in nodes[-each - 1 : -1]]
    finally:
        world.close()


def main():
    with own_redis() as server:
        small, large = costs(server, 100), costs(server, 10_000)
    baseline = statistics.mean(small[0] + small[1])
    for when, samples in zip(("early", "late"), large, strict=True):
        row(f"One job of 10,000, {when} / of 100, mean", statistics.mean(samples), baseline, "kB", at_most(2))
    row("The dearest job of 10,000 / the target", max(large[0] + large[1]), TARGET_KB, "kB", at_most(1))


if __name__ == "__main__":
    main()
