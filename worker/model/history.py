"""A task's jobs across its rounds.

From them follow the counts and id sets in the record, and the sites at which the jobs fail.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile

from worker.model import exit_codes
from worker.model.base import replace
from worker.model.job_ids import IdSet
from worker.model.jobs import (
    Attempt,
    JobState,
    Node,
    Nodes,
    Resources,
    StoppedBy,
    as_ranges,
    from_ranges,
    job_order,
)
from worker.model.record import UNCOLLECTED, UNDELIVERED, Record, Round, RoundState
from worker.model.states import Status

MIN_FAILED, MIN_SUCCEEDED = 3, 2
"""A site counts as failing only if this many jobs have failed there, and succeeded elsewhere."""
GOOD_SHARE = 0.75
"""The share of jobs that must succeed at the other sites. Otherwise the program itself may be at fault."""
MAX_SITES = 10
_NOT_THE_SITES_FAULT = (exit_codes.MEMORY, exit_codes.DISK, exit_codes.IDLE, exit_codes.OTHER_REMOVAL)


@dataclass(frozen=True, slots=True)
class JobHistory:
    """A job across its rounds."""

    id: str
    parts: list[tuple[Round, Node]]
    """Oldest first."""

    @property
    def round(self) -> Round:
        return self.parts[-1][0]

    @property
    def node(self) -> Node:
        return self.parts[-1][1]

    @property
    def state(self) -> JobState:
        return self.node.state

    @property
    def cause(self) -> str:
        """Why the job failed, in one line."""
        if self.node.note or not self.node.attempts:
            return self.node.note
        return self.node.attempts[-1].cause

    @property
    def last_asked(self) -> Resources:
        """The resources that a further round starts from. A round that never started does not count."""
        started = [node for round_, node in self.parts if round_.state is not RoundState.CANCELLED]
        return (started[-1] if started else self.node).asked

    @property
    def attempts(self) -> list[Attempt]:
        """Of all its rounds, oldest first."""
        return [attempt for _, node in self.parts for attempt in node.attempts]

    @property
    def refused_by(self) -> list[str]:
        """The schedd of each of its latest rounds in a row in which it was refused, the latest first."""
        refused = takewhile(lambda part: part[1].stopped_by is StoppedBy.REFUSAL, reversed(self.parts))
        return [round_.schedd or "" for round_, _ in refused]

    @property
    def has_succeeded(self) -> bool:
        """True also while its files are still being transferred."""
        attempts = self.node.attempts
        on_their_way = self.state is JobState.TRANSFERRING and bool(attempts) and not attempts[-1].exit_code
        return self.state is JobState.FINISHED or on_their_way

    @property
    def once_succeeded(self) -> bool:
        """Whether any attempt succeeded, even if its result was lost or the job was run again."""
        return any(attempt.exit_code in (0, exit_codes.RESULT_LOST) for attempt in self.attempts)

    def hung(self, cpu_share: float) -> bool:
        """Whether it was last removed for its run time, having used less than this share of one core."""
        last = self.last_attempt
        if not last or last.exit_code != exit_codes.WALL_TIME or last.cpu_user_s is None:
            return False
        return last.cpu_user_s + (last.cpu_system_s or 0) < cpu_share * (last.wall_s or 0)

    @property
    def last_attempt(self) -> Attempt | None:
        return next((node.attempts[-1] for _, node in reversed(self.parts) if node.attempts), None)


def job_histories(record: Record, nodes: Mapping[int, Nodes]) -> dict[str, JobHistory]:
    """Return every job of a task, in order of id."""
    parts: dict[str, list[tuple[Round, Node]]] = {}
    killed = from_ranges(record.killed_jobs)
    for round_ in record.rounds:
        for job_id, node in nodes.get(round_.number, {}).items():
            shown = _as_shown(round_, node, record.kill is Status.KILLED or job_id in killed)
            parts.setdefault(job_id, []).append((round_, shown))
    return {job_id: JobHistory(job_id, parts[job_id]) for job_id in sorted(parts, key=job_order)}


def count_states(jobs: Mapping[str, JobHistory]) -> dict[str, int]:
    return dict(Counter(job.state.value for job in jobs.values()))


def shown_state(node: Node) -> JobState:
    """A job that has succeeded is shown as transferring until its files have arrived."""
    on_their_way = node.state is JobState.FINISHED and (node.deliveries or node.uncollected)
    return JobState.TRANSFERRING if on_their_way else node.state


def _as_shown(round_: Round, node: Node, is_killed: bool) -> Node:
    """The unfinished jobs of a cancelled or abandoned round are shown as failed, or as killed."""
    if shown_state(node) is not node.state:
        return replace(node, state=shown_state(node))
    if round_.state not in (RoundState.CANCELLED, RoundState.ABANDONED) or node.state.final:
        return node
    state = JobState.KILLED if is_killed else JobState.FAILED
    stopped_by = StoppedBy.ABANDON if round_.state is RoundState.ABANDONED else None
    return Node(
        asked=node.asked, state=state, attempts=node.attempts, note=round_.reason, stopped_by=stopped_by
    )


def ids_with(round_: Round, *tags: str) -> set[str]:
    """Return the jobs that are in one of these states, or are UNCOLLECTED or UNDELIVERED."""
    return from_ranges(",".join((round_.ids or {}).get(tag, "") for tag in tags))


def id_set(round_: Round, *tags: str) -> IdSet:
    """As `ids_with`, in a time that does not grow with the length of a range."""
    return IdSet.of_ranges(*((round_.ids or {}).get(tag, "") for tag in tags))


def state_after_attempts(node: Node) -> str:
    """Return the job's state and note, for a row below its attempts. Empty if they have said it all."""
    last_code = node.attempts[-1].exit_code if node.attempts else None
    repeats_the_attempt = node.state is JobState.KILLED and last_code == exit_codes.OTHER_REMOVAL
    if node.state.final and (repeats_the_attempt or not node.note):
        return ""
    return f"{node.state}: {node.note}" if node.note else node.state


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
        return given_up, record.status is Status.KILLED, any(given_up) and (record.kill, record.killed_jobs)

    return what_decides(old) == what_decides(new)


def _tags(node: Node) -> set[str]:
    tags = set() if node.state is JobState.FINISHED else {node.state.value}
    if node.uncollected:
        tags.add(UNCOLLECTED)
    elif node.deliveries:
        tags.add(UNDELIVERED)
    return tags


def summed_up(round_: Round, nodes: Nodes) -> Round:
    """Return a round whose size and sets of ids are those of these jobs."""
    ids = defaultdict(list)
    for job_id, node in nodes.items():
        for tag in _tags(node):
            ids[tag].append(job_id)
    tags = {tag: as_ranges(ids[tag]) for tag in sorted(ids)}
    return replace(round_, size=len(nodes), jobs=as_ranges(nodes), ids=tags)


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
        ids[tag] = ((id_set(round_, tag) | IdSet.of(added[tag])) - IdSet.of(dropped[tag])).as_ranges()
    record = record.with_round(number, ids={tag: text for tag, text in sorted(ids.items()) if text})
    return replace(record, counts=dict(+counts))


def failing_sites(jobs: Iterable[JobHistory]) -> tuple[str, ...]:
    """A job counts once at each site, by its last attempt there, so that retries do not add up."""
    failed: Counter[str] = Counter()
    succeeded: Counter[str] = Counter()
    for job in jobs:
        went_well = {
            attempt.site: attempt.exit_code == 0
            for _, node in job.parts
            for attempt in (node.attempts[:-1] if node.state is JobState.KILLED else node.attempts)
            if attempt.site and attempt.exit_code not in _NOT_THE_SITES_FAULT
        }
        for site, well in went_well.items():
            (succeeded if well else failed)[site] += 1
    suspects = [site for site, n in failed.most_common(MAX_SITES) if n >= MIN_FAILED and n > succeeded[site]]
    good, bad = (sum(n for site, n in tally.items() if site not in suspects) for tally in (succeeded, failed))
    return tuple(sorted(suspects)) if good >= max(MIN_SUCCEEDED, GOOD_SHARE * (good + bad)) else ()


def failing_site_warning(site: str) -> str:
    return (
        f"{site} has failed most of this task's jobs that ran there, while they succeed elsewhere. "
        "Further rounds, also those of a resubmit, avoid it as long as a job has another site."
    )
