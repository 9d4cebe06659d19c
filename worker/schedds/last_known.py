"""The schedds' state from Redis alone, so that a silent collector or schedd cannot delay the caller."""

from dataclasses import replace

from worker import clock
from worker.contracts.services import Services
from worker.model.ads import Ad
from worker.schedds.standing import Fitness, Standing, standings_of
from worker.store.schedd_history import Sample


def last_known(services: Services) -> list[Standing]:
    """Return every schedd that a collector lists, that has our DAGs, or that the settings name.

    This reads only Redis, so a silent collector or schedd cannot delay it.
    """
    settings = services.settings.schedds
    ads: dict[str, Ad] = {name: {} for name in (*services.store.watched_schedds(), *settings.weights)}
    for copy in map(services.directory.copy, (None, *settings.other_collectors)):
        ads |= copy.ads if copy else {}
    return [
        found if found.offer.ad else replace(found, fitness=Fitness.UNREACHABLE, why="not listed")
        for found in standings_of(services, ads)
    ]


def sample_of(status: Standing) -> Sample:
    def jobs(state: str) -> int:
        count = status.offer.ad.get(f"Total{state}Jobs")
        return count if isinstance(count, int) else 0

    return Sample(
        time=clock.now(),
        state=status.why,
        ready=status.fitness is Fitness.READY,
        reachable=status.fitness is not Fitness.UNREACHABLE,
        dags=status.offer.dags,
        waiting=status.queueing,
        running=jobs("Running"),
        idle=jobs("Idle"),
        held=jobs("Held"),
        failures=status.stats.failures,
    )
