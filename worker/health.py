"""Judges whether work moves. Flower, `doctor`, the metrics with their alerts, and the commands all ask here.

It reads only Redis, and goes by Redis's clock and the workers' settings, so all of them get the same answer.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum, StrEnum, auto

from worker import clock
from worker.engine.waiting_tasks import undelivered_s, waiting_tasks
from worker.errors import Fail
from worker.model.base import DAY
from worker.model.dataset import some_of
from worker.model.states import Status
from worker.model.waiting import Waiting
from worker.schedds.availability import Availability, ScheddStatus, last_known
from worker.services import Services
from worker.store import heartbeats, keys, workers
from worker.store.heartbeats import Worker
from worker.store.replicas import replicas_online, wants_replica
from worker.store.restarts import unknown_dags
from worker.store.space import ARTIFACTS, REDIS, Space

NO_WORKER = "No worker is alive."
LATE_S = 300
"""How late a kill, the collector's answer or a step of a busy service may be."""


class Kind(StrEnum):
    """The label of a problem in the metrics. Each has an alert."""

    NO_WORKER = auto()
    WORKER = auto()
    HOUSEKEEPER = auto()
    STEPS = auto()
    RECURRING = auto()
    NO_SCHEDD = auto()
    SCHEDD_UNREACHABLE = auto()
    SCHEDD_FAILING = auto()
    COLLECTOR = auto()
    STORAGE_LOW = auto()
    STORAGE_FULL = auto()
    NO_REPLICA = auto()
    UNREADABLE = auto()
    STALLED = auto()
    HELD_UP = auto()
    DELIVERIES = auto()
    UNKNOWN_DAGS = auto()


class Level(IntEnum):
    WELL = 0
    WARNING = 1
    FAULT = 2
    """Something is broken, and other work goes on."""
    NO_START = 3
    NO_MOVE = 4
    """What the records say of tasks and jobs may be out of date."""


@dataclass(frozen=True)
class Problem:
    level: Level
    kind: Kind
    subject: str
    """The worker, schedd, action, store or kind of wait, if it is about one."""
    text: str
    remedy: str


@dataclass(frozen=True)
class Health:
    problems: list[Problem]
    """The worst first."""
    workers: list[Worker]
    """Those of which some process is alive."""
    schedds: list[ScheddStatus]

    @property
    def level(self) -> Level:
        return self.problems[0].level if self.problems else Level.WELL

    def worst(self, at_least: Level) -> Problem | None:
        return self.problems[0] if self.level >= at_least else None


def health(services: Services, *, quick: bool = False) -> Health:
    """`quick` leaves out the stores and single tasks. Its cost then does not grow with the tasks."""
    services = services.as_the_workers()
    known = heartbeats.read(services.redis)
    now, silence_s = clock.now(), services.settings.monitoring.silence_s
    # The parts of a worker that dies fall silent at slightly different times. None of them is frozen.
    alive = [worker for worker in known if now - worker.latest < silence_s / 2]
    is_new = bool(alive) and all(now - worker.started < silence_s for worker in alive)
    problems = list(_of_workers(known, alive, now, silence_s))
    moves = all(problem.level < Level.NO_MOVE for problem in problems)
    if not is_new:
        problems += _of_steps(services, alive if moves else [], now, silence_s)
    schedds = []
    try:
        schedds = last_known(services)
        problems += _of_schedds(services, schedds, is_up_to_date=moves and not is_new)
    except (ValueError, Fail) as error:  # which must not keep anybody from seeing a task
        remedy = f"Upgrade if a newer release wrote it. Otherwise delete {keys.stats('SCHEDD')} in Redis."
        text = f"What is stored of a schedd cannot be read: {error}"
        problems.append(Problem(Level.FAULT, Kind.UNREADABLE, "schedds", text, remedy))
    if not quick:
        problems += (*_of_recurring(services), *_of_stores(services), *_of_tasks(services))
    return Health(sorted(problems, key=lambda problem: -problem.level), alive, schedds)


def _of_workers(known: list[Worker], alive: list[Worker], now: float, silence_s: float) -> Iterator[Problem]:
    def is_old(when: float) -> bool:
        return now - when > silence_s

    def problem(kind: Kind, worker: Worker, text: str, since: float, *, others_work: bool) -> Problem:
        host, _, pid = worker.name.rpartition(":")
        remedy = f"Read its log, and restart it. If it does not stop, `kill -KILL {pid}` on {host} is safe."
        said = f"Worker {worker.name} {text}. That began {now - since:.0f} s ago."
        return Problem(Level.FAULT if others_work else Level.NO_MOVE, kind, worker.name, said, remedy)

    if not alive:
        remedy = "Start one with `celery -A worker worker`. If one is running, compare its redis_url."
        yield Problem(Level.NO_MOVE, Kind.NO_WORKER, "", NO_WORKER, remedy)
    steps_run = any(not is_old(min(w.main, w.queue, max(w.processes, default=now))) for w in alive)
    polls_run = any(not is_old(worker.housekeeper) for worker in alive)
    for worker in alive:
        frozen = [beat for beat in worker.processes if is_old(beat)]
        if is_old(worker.main):
            text = "takes no messages: its main process is frozen, or cannot reach Redis"
            yield problem(Kind.WORKER, worker, text, worker.main, others_work=steps_run)
        elif frozen:
            text = f"has {len(frozen)} of its {len(worker.processes)} step processes frozen"
            yield problem(Kind.WORKER, worker, text, max(frozen), others_work=steps_run)
        elif is_old(worker.queue):
            text = "takes no messages: it runs, but does not read the queue"
            yield problem(Kind.WORKER, worker, text, worker.queue, others_work=steps_run)
        if is_old(worker.housekeeper):
            text = "runs no recurring actions, such as the polls of jobs: their process has stopped"
            yield problem(Kind.HOUSEKEEPER, worker, text, worker.housekeeper, others_work=polls_run)
    last_start = max((worker.started for worker in known), default=0)
    for worker in known:
        if is_old(worker.latest) and worker.latest >= last_start:  # or it was killed, and is replaced
            text = "gives no sign of life: it is frozen, cut off from Redis, or has died"
            yield problem(Kind.WORKER, worker, text, worker.latest, others_work=True)


def _of_steps(services: Services, working: list[Worker], now: float, silence_s: float) -> Iterator[Problem]:
    """Steps that wait for something are not due. Those in a long queue are, so see whether any step runs."""
    store, remedy = services.store, "Read the workers' logs, and restart the workers."
    last_step = max((max(worker.step, worker.started) for worker in working), default=0)
    long_ago = now - silence_s - services.settings.engine.grace_s  # enough to replace a lost message
    is_still = working and last_step < long_ago
    if is_still and (new := store.get_many(store.up_to(keys.in_status(Status.NEW), long_ago, 10))):
        text = f"No step has run for {now - last_step:.0f} s, although {new[0].name} waits for its first."
        yield Problem(Level.NO_MOVE, Kind.STEPS, "", text, remedy)
    late_s = LATE_S if now - last_step < silence_s else silence_s
    if names := store.up_to(keys.DUE, now - late_s, 1000):
        text = f"The steps of {len(names)} task(s) are over {late_s:g} s overdue: {some_of(names, 3)}."
        yield Problem(Level.WARNING, Kind.STEPS, "", text, remedy)


def _of_schedds(services: Services, schedds: list[ScheddStatus], *, is_up_to_date: bool) -> Iterator[Problem]:
    """Unless `is_up_to_date`, no worker may have asked the collector lately, so that is not blamed."""
    settings, listing = services.settings.schedds, services.directory.copy(None)
    listed = listing.ads if listing else {}
    if not listed and not is_up_to_date:
        return
    age_s = clock.now() - listing.answered if listing and is_up_to_date else 0
    mend_collector = "Check the collector and its schedds with `taskworker doctor`."
    if not schedds:
        yield Problem(Level.NO_START, Kind.NO_SCHEDD, "", "No schedd is known.", mend_collector)
    elif age_s > settings.collector_copy_s:
        text = "No schedd takes new DAGs, since the list of them is too old."
        yield Problem(Level.NO_START, Kind.NO_SCHEDD, "", text, mend_collector)
    elif not any(schedd.is_usable and schedd.offer.name in listed for schedd in schedds):
        states = "; ".join(f"{schedd.offer.name} is {schedd.why}" for schedd in schedds)
        remedy = " ".join(dict.fromkeys(way for schedd in schedds for way in _ways_to_use(schedd)))
        text = f"No schedd takes new DAGs: {states}."
        yield Problem(Level.NO_START, Kind.NO_SCHEDD, "", text, remedy or mend_collector)
    if age_s > settings.collector_refresh_s + LATE_S:
        text = f"The collector last listed the schedds {age_s / 60:,.0f} min ago."
        yield Problem(Level.WARNING, Kind.COLLECTOR, "", text, mend_collector)
    for schedd in schedds:
        name, text = schedd.offer.name, f"{schedd.offer.name} is {schedd.why}."
        if not schedd.is_reachable:
            remedy = "Tasks with a DAG there wait. Bring it back, or give it up with `taskworker abandon`."
            yield Problem(Level.WARNING, Kind.SCHEDD_UNREACHABLE, name, text, remedy)
        elif schedd.availability is Availability.UNWELL:
            remedy = "Check its load, and fix the last error that `taskworker schedds` gives."
            yield Problem(Level.WARNING, Kind.SCHEDD_FAILING, name, text, remedy)


def _ways_to_use(schedd: ScheddStatus) -> Iterator[str]:
    if schedd.stats.drained:
        yield "Resume a drained one with `taskworker schedds resume NAME`."
    if not schedd.offer.weight:
        yield "Give one a weight above 0 in schedds.weights, and restart the workers."
    if not schedd.offer.max_dags:
        yield "Raise its MAX_RUNNING_SCHEDULER_JOBS_PER_OWNER above 0."
    if not schedd.is_reachable or schedd.availability is Availability.UNWELL:
        yield "`taskworker doctor` tries each schedd, and says what is wrong with it."


def _of_recurring(services: Services) -> Iterator[Problem]:
    limit_s = services.settings.engine.recurring_time_limit_s
    hangs = '"has not returned" in the workers\' logs says where it hangs, often on a dead mount or server.'
    crashes = '"Unexpected error" in the workers\' logs has the traceback. Report it as a bug.'
    for key, what, remedy in (
        (keys.HUNG, f"did not return within {limit_s:g} s", hangs),
        (keys.CRASHED, "ended in an unexpected error", crashes),
    ):
        for action, subjects in sorted(workers.failed_runs(services.redis, key).items()):
            where = f" ({some_of([*filter(None, subjects)])})" if any(subjects) else ""
            text = f"The latest run of {action}{where} {what}."
            yield Problem(Level.FAULT, Kind.RECURRING, action, text, remedy)


def room_in_words(store: str, space: Space) -> str:
    name = {REDIS: "Redis", ARTIFACTS: "The artifact store"}[store]
    free = "no known limit" if space.free is None else f"{space.free / 2**20:,.0f} MB free"
    if space.full:
        return f"{name} is full{'' if space.free is None else f' ({free})'}, so new work is refused."
    return f"{name} is short of room ({free})." if space.low else f"{name} has {free}."


def _of_stores(services: Services) -> Iterator[Problem]:
    for store, space in services.room.spaces().items():
        more = "raise maxmemory" if store == REDIS else "enlarge the artifact store"
        remedy = f"Delete ended tasks with `taskworker purge --older-than DAYS --yes`, or {more}."
        if space.full:
            yield Problem(Level.NO_START, Kind.STORAGE_FULL, store, room_in_words(store, space), remedy)
        elif space.low:
            yield Problem(Level.WARNING, Kind.STORAGE_LOW, store, room_in_words(store, space), remedy)
    if wants_replica(services.redis, services.settings.storage) and not replicas_online(services.redis):
        remedy = "Start a replica, or fix its connection to the master: see its log, and its masterauth."
        level, effect = Level.WARNING, "The service goes on, with one copy of each task."
        if services.settings.storage.without_replica == "stop":
            level, effect = Level.NO_START, "No request is taken, and no DAG starts."
        yield Problem(level, Kind.NO_REPLICA, "", f"Redis's master has no replica. {effect}", remedy)


_REMEDIES = {
    Waiting.FAULT: "The workers' logs have the error. No job is harmed, and it is tried every minute.",
    Waiting.KILL: "Check the schedd with `taskworker schedds`.",
    Waiting.RELEASE: "Release the DAGs with condor_release when their jobs may go on, or kill the tasks.",
    Waiting.SCHEDD: "Bring the schedd back, or give it up with `taskworker abandon`.",
    Waiting.RESULTS: "Check the artifact store and the schedd. The results stay at the schedd meanwhile.",
}
"""The other waits are normal: for a DAG slot, another try, a delivery, or because an action raised Wait."""


def waits_in_words(sentences: Mapping[str, str]) -> str:
    return f"{len(sentences)} task(s) wait: {some_of(sentences)}. The first says: {sentences[min(sentences)]}"


def _of_tasks(services: Services) -> Iterator[Problem]:
    store, waiting = services.store, waiting_tasks(services)
    slow = (r for r in store.get_many(waiting[Waiting.KILL]) if (r.killed_at or 0) < clock.now() - LATE_S)
    waiting[Waiting.KILL] = {record.name: record.note for record in slow}
    for wait, remedy in _REMEDIES.items():
        if tasks := waiting[wait]:
            grade = (Level.FAULT, Kind.STALLED) if wait is Waiting.FAULT else (Level.WARNING, Kind.HELD_UP)
            yield Problem(*grade, wait, waits_in_words(tasks), remedy)
    if names := store.names(status=Status.KILLFAILED):
        text = f"{len(names)} task(s) could not be killed: {some_of(names)}."
        remedy = "`taskworker status NAME` says why. Fix that, and kill them again."
        yield Problem(Level.WARNING, Kind.HELD_UP, Waiting.KILL, text, remedy)
    if names := [name for name, seconds in undelivered_s(services).items() if seconds > DAY]:
        text = f"{len(names)} task(s) have waited over a day since their jobs ended: {some_of(names)}."
        remedy = "`taskworker status NAME` says which service they wait for."
        yield Problem(Level.WARNING, Kind.DELIVERIES, "", text, remedy)
    if errors := store.unreadable():
        text = f"{len(errors)} task(s) cannot be read: {some_of(errors)}. {errors[min(errors)]}"
        remedy = (
            "Upgrade the workers if a newer release wrote them. Otherwise `taskworker repair NAME`, "
            "and if that is refused, `taskworker purge --unreadable NAME --yes`."
        )
        yield Problem(Level.FAULT, Kind.UNREADABLE, "", text, remedy)
    live = [dag for dag in unknown_dags(services.redis) if dag.live]
    for schedd, count in Counter(dag.schedd for dag in live).items():
        dags = [f"{dag.task} (cluster {dag.cluster} at {schedd})" for dag in live if dag.schedd == schedd]
        text = f"{count} DAG(s) run for tasks that Redis does not know: {some_of(dags)}."
        remedy = "Nobody fetches their outputs. Tell their users, and let them finish or remove them."
        yield Problem(Level.WARNING, Kind.UNKNOWN_DAGS, schedd, text, remedy)
