"""Keeps `Round.ids` and `Record.counts` up to date, so that finding a few jobs needs no read of all."""

from collections import Counter, defaultdict

from worker.model.base import replace
from worker.model.history import shown_state
from worker.model.id_ranges import as_ranges, from_ranges
from worker.model.jobs import JobState, Node, Nodes
from worker.model.record import UNCOLLECTED, UNDELIVERED, Record, Round, RoundState
from worker.model.states import Status


def ids_with(round_: Round, *tags: str) -> set[str]:
    """Return the jobs that are in one of these states, or are UNCOLLECTED or UNDELIVERED."""
    return set().union(*(from_ranges((round_.ids or {}).get(tag, "")) for tag in tags))


def status_in_words(record: Record) -> str:
    if record.kill and not record.ended:
        return f"{record.status} (kill pending)"
    killed, going = from_ranges(record.killed_jobs), [state for state in JobState if not state.final]
    pending = killed and any(killed & ids_with(round_, *going) for round_ in record.live_rounds)
    return record.status + " (job kill pending)" * bool(pending)


def counted_alike(old: Record, new: Record) -> bool:
    """Whether the same jobs give the same counts under both records."""

    def what_decides(record: Record) -> object:
        given_up = [round_.state in (RoundState.CANCELLED, RoundState.ABANDONED) for round_ in record.rounds]
        return given_up, record.status is Status.KILLED, any(given_up) and record.kill

    return what_decides(old) == what_decides(new)


def _tags(node: Node) -> set[str]:
    tags = set() if node.state is JobState.FINISHED else {node.state.value}
    if node.uncollected:
        tags.add(UNCOLLECTED)
    elif node.deliveries:
        tags.add(UNDELIVERED)
    return tags


def with_jobs(record: Record, number: int, before: Nodes, after: Nodes) -> Record:
    """Update the record for a change to some jobs of a round. At first, `before` must hold them all."""
    round_ = record.rounds[number]
    first_time = round_.ids is None
    added: dict[str, set[str]] = defaultdict(set)
    dropped: dict[str, set[str]] = defaultdict(set)
    counts = Counter(record.counts)
    for job_id, old in before.items():
        new = after.get(job_id, old)
        old_tags, new_tags = set() if first_time else _tags(old), _tags(new)
        for tag in new_tags - old_tags:
            added[tag].add(job_id)
        for tag in old_tags - new_tags:
            dropped[tag].add(job_id)
        counts[shown_state(old).value] -= 1
        counts[shown_state(new).value] += 1
    ids = dict(round_.ids or {})
    for tag in {*added, *dropped}:
        ids[tag] = as_ranges((ids_with(round_, tag) | added[tag]) - dropped[tag])
    record = record.with_round(number, ids={tag: text for tag, text in sorted(ids.items()) if text})
    return replace(record, counts=dict(+counts))
