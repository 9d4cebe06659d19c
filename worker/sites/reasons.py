"""Why a job does not fit, and the words in which that is said."""

from collections.abc import Iterable, Sequence

from worker.model import dataset
from worker.model.base import Frozen

RULES = (
    *("cpu_time", "site", "grid_ce", "platform", "job_type"),
    *("banned_site", "banned_grid_ce", "banned_platform", "banned_job_type"),
    *("tags", "processors", "memory", "owner_group", "required_tags", "running_limit"),
    *("architecture", "wall_time", "disk", "gpu", "job_requirements", "slot_requirements", "no_offer"),
)


class Reason(Frozen, frozen=True):
    rule: str
    """One of RULES."""
    text: str
    gap: float = 1
    """The share of the request that the slot or queue lacks, from 0 to 1."""


def shortfall(asked: float, offered: float) -> float:
    return 1 - offered / asked


def distance(reasons: Sequence[Reason]) -> tuple[int, float]:
    return len(reasons), sum(reason.gap for reason in reasons)


def nearest(offers: Iterable[list[Reason]]) -> list[Reason]:
    """Return the reasons against the offer that comes closest."""
    return min(offers, key=distance, default=[])


def in_rule_order(reasons: Iterable[Reason]) -> tuple[Reason, ...]:
    return tuple(sorted(dict.fromkeys(reasons), key=lambda reason: RULES.index(reason.rule)))


def some_of(names: Iterable[str], limit: int = 8) -> str:
    """Return names of sites, queues or tags for a message. There may be none."""
    listed = list(names)
    return dataset.some_of(listed, limit) if listed else "none"


def name_jobs(job_ids: Sequence[str]) -> str:
    """Return "job 7" or "jobs 1 to 40, 45". A hyphen would make a range look like the id of a tail job."""
    spans: list[list[str]] = []
    for job_id in job_ids:
        if spans and spans[-1][-1].isdigit() and job_id == str(int(spans[-1][-1]) + 1):
            spans[-1][1:] = [job_id]
        else:
            spans.append([job_id])
    shown = ", ".join(" to ".join(span) for span in spans[:6])
    rest = f", ... ({len(job_ids)} in all)" if len(spans) > 6 else ""
    return f"job{'s' * (len(job_ids) > 1)} {shown}{rest}"
