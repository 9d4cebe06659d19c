"""The schedds as Redis has them. Neither a collector nor a schedd is asked, so neither can hold this up."""

from dataclasses import replace

from worker import clock
from worker.contracts.services import Services
from worker.model.ads import Ad
from worker.schedds.standing import Fitness, Standing, standings_of
from worker.store.schedd_history import Sample


def last_known(services: Services) -> list[Standing]:
    """Return those that a collector lists, that have our DAGs, or that the settings name."""
    settings = services.settings.schedds
    ads: dict[str, Ad] = {name: {} for name in (*services.store.watched_schedds(), *settings.weights)}
    for copy in map(services.directory.copy, (None, *settings.other_collectors)):
        ads |= copy.ads if copy else {}
    return [
        found if found.offer.ad else replace(found, fitness=Fitness.UNREACHABLE, why="not listed")
        for found in standings_of(services, ads)
    ]


def sample_of(standing: Standing) -> Sample:
    def jobs(state: str) -> int:
        count = standing.offer.ad.get(f"Total{state}Jobs")
        return count if isinstance(count, int) else 0

    return Sample(
        time=clock.now(),
        state=standing.why,
        ready=standing.fitness is Fitness.READY,
        reachable=standing.fitness is not Fitness.UNREACHABLE,
        dags=standing.offer.dags,
        waiting=standing.queueing,
        running=jobs("Running"),
        idle=jobs("Idle"),
        held=jobs("Held"),
        failures=standing.stats.failures,
    )
