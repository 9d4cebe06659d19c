"""Draws histories. Each rule is one event of the World, after which the service may get some work done."""

from collections import Counter

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tests.histories.ending import play_out
from tests.histories.faults import FAULTS, GOOD_RUN, Trap
from tests.histories.ledger import FULL_SPOOL, LOSSES
from tests.histories.service import OFTEN, SCHEDDS, SELDOM
from tests.histories.story import DAY, HOUR, MINUTE, START
from tests.histories.world import World

STEPS = 16
PLOTS = (
    *("ok", "ok", "slow-ok", "slow-ok", "final", "slow-final", "memory", "memory slow-ok", "slow-memory"),
    *("memory memory slow-ok", "passing", "passing slow-ok", "passing passing passing", "passing memory"),
    *("skip", "slow-skip", "skip skip", "skip final", "skip skip skip", *LOSSES, *FULL_SPOOL),
)
SIZES = ({}, {}, {}, {"round_jobs": 1}, {"round_jobs": 2}, {"round_jobs": 1, "max_live_rounds": 3})
"""With the small rounds, most tasks and resubmissions are divided."""


def _each(event, *arguments):
    return [(event, number, *arguments) for number in (0, 0, 1, 2)]


USERS = [*_each("kill"), *_each("kill_waiting_job"), *_each("resubmit") * 2, ("restart",)]
MENDING = [*_each("recover") * 2, *_each("force") * 2, *_each("fetch")]
UPKEEP = [*_each("repair", "record"), *_each("repair", "jobs"), ("purge", 0)]
HOLDS = [*_each("hold", "SIGUSR1"), *_each("hold"), *_each("release") * 2]
REMOVALS = [*_each("remove"), *_each("remove_job"), ("remove", 0, True), *_each("abandon")]
DAGMAN = [
    *(*_each("delay_posts") * 2, *_each("kill_dagman"), *_each("end_job") * 2),
    *(*_each("evict"), *_each("evict", False)),
    *(*_each("break_post", "before"), *_each("break_post", "after")),
]
OUTAGES = [("outage", "store"), *(("outage", name, kind) for name in SCHEDDS for kind in ("down", "silent"))]
BITS = [
    *(*_each("nudge"), ("pool",), ("serve", 1), ("serve", 3), ("serve", 4), ("serve",)),
    *(("recur", action) for action in ("LookAtSchedds", *OFTEN, *SELDOM)),
]
IN_BETWEEN = (
    [("work",), ("work", MINUTE)] * 12 + USERS + MENDING + UPKEEP + HOLDS + REMOVALS + DAGMAN + OUTAGES + BITS
)

STEPS_OF_TASKS = ("DagmanSubmitter",) * 3 + ("DagmanResubmitter",) * 2 + ("DagmanKiller", "DagmanCreator")
RUNS = (*STEPS_OF_TASKS, "LookAtSchedds", "LookAtSchedds", "CollectResults", *OFTEN, *SELDOM, "command")
CALLS = [
    *(("schedd", call) for call in (0, 0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 5)),
    *(("script", call) for call in (0, 0, 1, 1, 2, 2, 3, 4)),
    *(("store", call) for call in (0, 0, 1, 2)),
    *(("redis", call) for call in range(24)),
]
ROWS = [
    [Trap(*call, fault)] * times + [GOOD_RUN] * good
    for *call, fault in (
        *(
            ("schedd", 0, "refused"),
            ("schedd", 2, "reply lost"),
            ("schedd", 3, "refused"),
            ("store", 0, "refused"),
        ),
        *(("script", 0, "crash after"), ("script", 1, "refused"), ("schedd", 3, "crash after")),
    )
    for times in (1, 2, 3, 4, 5)
    for good in (0, 1)
]
AFTERWARDS = [None] * 5 + [("serve",)] * 3 + [("work", 30)] * 6 + [("work", 16 * MINUTE)] * 2

one_of = st.sampled_from
then = one_of(AFTERWARDS)
tasks = st.tuples(
    st.just("submit"),
    st.lists(one_of(PLOTS), min_size=1, max_size=4),
    one_of((None, None, *SCHEDDS)),
    one_of(("alice", "alice", "bob")),
    one_of((100, 100, 100, 2_000_000)),
    st.booleans(),
    one_of((1, 1, 2, 4)),
)
# Outputs at a storage site do not depend on the result.
stored_plots = st.lists(
    one_of([p for p in PLOTS if not p.startswith(("result", "full"))]), min_size=1, max_size=3
)
tasks_alike = st.tuples(st.just("submit_alike"), stored_plots, stored_plots)


def _traps(calls, faults):
    return st.builds(
        lambda run, call, fault: ("lay", run, Trap(*call, fault)), one_of(RUNS), one_of(calls), faults
    )


traps = _traps(CALLS, one_of(FAULTS) | one_of(IN_BETWEEN))
interruptions = _traps([call for call in CALLS if call[0] != "redis"], one_of(IN_BETWEEN))
rows = st.tuples(one_of(STEPS_OF_TASKS), one_of(ROWS), one_of(ROWS)).map(
    lambda drawn: ("lay", drawn[0], *drawn[1], *drawn[2])
)


def _rule(events):
    @rule(event=events, then=then)
    def step(self, event, then):
        self.happen(event, then)

    return step


class Histories(RuleBasedStateMachine):
    def __init__(self, server, tally):
        super().__init__()
        self._server, self._tally = server, tally
        self._world, self._events = None, []

    @initialize(
        delay=one_of((900, 0)),
        sizes=one_of(SIZES),
        trap=st.none() | traps | rows,
        task=tasks,
        then=then,
        copy=one_of((0, 1, 2)),
    )
    def begin(self, delay, sizes, trap, task, then, copy):
        """Redis is first copied before the task is known, before any work on it, or after some."""
        self._settings = {"retry_delay_s": delay, **sizes}
        self._world = World(self._server, **self._settings)
        events = [task, then]
        events.insert(copy, ("back_up",))
        self.happen(trap, *events)

    def happen(self, *events):
        for event in filter(None, events):
            self._events.append(event)
            self._checked(self._world.happen, *event)

    def _checked(self, do, *arguments):
        try:
            do(*arguments)
        except BaseException as error:
            world, self._world = self._world, None
            world.close()
            error.add_note(f"\nreplay(server, {self._events}, **{self._settings})")
            raise

    submit = _rule(tasks | tasks_alike)
    user_acts = _rule(one_of(USERS))
    user_mends = _rule(one_of(MENDING))
    operator_keeps_up = _rule(one_of(UPKEEP))
    operator_holds = _rule(one_of(HOLDS))
    operator_removes = _rule(one_of(REMOVALS))
    dagman_stumbles = _rule(one_of(DAGMAN))
    outage = _rule(one_of(OUTAGES + [("mend",)] * 5 + [("lose_messages",), ("repeat_messages",)] * 2))
    redis_is_copied = _rule(st.just(("back_up",)))
    redis_is_restored = _rule(st.just(("restore",)))
    something_moves = _rule(one_of(BITS))
    time_passes = _rule(
        one_of([("work", s) for s in (30, 6 * MINUTE, 6 * HOUR, 6 * HOUR, 3 * DAY, 12 * DAY)])
    )
    fault_waits = _rule(traps)
    something_comes_between = _rule(interruptions)
    faults_come_in_rows = _rule(rows)

    @rule(event=one_of(MENDING + _each("recover") * 2 + UPKEEP), then=then)
    def mending_follows_an_end(self, event, then):
        self.happen(("work", 6 * HOUR), *[("work", 6 * MINUTE)] * 3, event, then)

    def teardown(self):
        if world := self._world:
            self._tally.update(
                {"histories": 1, "events": len(self._events), "days": (world.story.now - START) / DAY}
            )
            self._checked(play_out, world)
            world.close()
            self._tally.update(world.ledger.tally + world.faults.struck)


def explore(server, histories, number, tally=None, *, shrink=False):
    """Return a tally of what has happened. Raises Broken."""
    tally = Counter() if tally is None else tally
    chosen = settings(
        max_examples=histories,
        stateful_step_count=STEPS,
        phases=[Phase.generate, *[Phase.shrink] * shrink],
        suppress_health_check=list(HealthCheck),
        derandomize=False,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(seed(number)(lambda: Histories(server, tally)), settings=chosen)
    return tally


def replay(server, events, **settings):
    """Go through one history and its ending. Return the records as they were before they expired."""
    world = World(server, **settings)
    try:
        for event in events:
            world.happen(*event)
        return play_out(world)
    finally:
        world.close()
