"""What a job asks of a queue, beyond memory, cores and run time."""

from worker.model.base import Frozen


class QueueNeeds(Frozen, frozen=True, kw_only=True):
    """Hashable, with sorted lists, so that jobs with the same needs are matched once."""

    cpu_time: int = 86400
    """Seconds, normalised to HEPSPEC06."""
    grid_ces: tuple[str, ...] = ()
    platforms: tuple[str, ...] = ()
    job_types: tuple[str, ...] = ()
    banned_sites: tuple[str, ...] = ()
    """Unlike a blacklist, these are banned even if the whitelist names them."""
    banned_grid_ces: tuple[str, ...] = ()
    banned_platforms: tuple[str, ...] = ()
    banned_job_types: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    whole_node: bool = False
    max_cores: int | None = None
    """The job takes up to this many cores if a slot has them free."""
