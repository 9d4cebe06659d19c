"""Runs one action of a chain, and writes the outcome to the record. It does not use Celery.

The shaper plugins set the resources of any jobs that the action has planned.
"""

import dataclasses
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import structlog
from redis import RedisError

from worker import clock
from worker.contracts.actions import Action, Context, Done, End, NextRound
from worker.contracts.hooks import naming_plugin
from worker.contracts.registry import ACTIONS, SHAPERS
from worker.contracts.services import Services
from worker.contracts.storage import StoreFull
from worker.engine import steps
from worker.engine.admission import limited, memory_cap
from worker.engine.lease import Lease
from worker.engine.readers import matters_to_readers, tell_readers
from worker.engine.waiting_rounds import divided
from worker.errors import Busy, Fail, LeaseLost, Refuse, Retry, TaskWorkerError, Wait
from worker.logs import get_logger, holding_task_lines
from worker.model.base import replace
from worker.model.jobs import Nodes, Resources
from worker.model.record import Change, Record
from worker.model.states import Command
from worker.reading import convert
from worker.store.connection import trouble
from worker.store.space import FreeSpace
from worker.store.workers import counted


def run_action(action: Action, context: Context) -> Done:
    done = action.run(context)
    if not isinstance(done, Done):
        raise Fail(
            f"{type(action).__name__}.run must return Done, not {done!r}. Contact {context.settings.contact}."
        )
    if not done.new_round or not context.services.hooks(SHAPERS):
        return done
    round_, nodes = done.new_round
    if any(earlier.plan == round_.plan for earlier in context.record.rounds):
        return done  # these jobs ran before, and keep the resources that their rerun was given
    warnings = list(done.warnings)
    shaped = {asked: _shaped(context, asked, warnings) for asked in {node.asked for node in nodes.values()}}
    nodes = {job_id: replace(node, asked=shaped[node.asked]) for job_id, node in nodes.items()}
    return dataclasses.replace(done, new_round=(round_, nodes), warnings=warnings)


def _shaped(context: Context, asked: Resources, warnings: list[str]) -> Resources:
    limits = context.settings.limits
    for name, shaper in context.services.hooks(SHAPERS).items():
        with naming_plugin(name):
            wanted = shaper.resources(context.request, asked)
        if wanted is asked:
            continue
        try:
            wanted = convert(msgspec.to_builtins(wanted), Resources)
            cores = min(wanted.cores, limits.max_cores)
            # The jobs may keep the memory that they had, since the limit is higher after the first round.
            most_mb = max(memory_cap(cores, limits, resubmit=False), asked.memory_mb * (cores >= asked.cores))
            within = replace(
                wanted,
                cores=cores,
                memory_mb=min(wanted.memory_mb, most_mb),
                runtime_min=min(wanted.runtime_min, limits.max_runtime_min),
            )
            asked, _ = limited(within, limits, resubmit=True)
        except (Refuse, TypeError) as error:
            raise Fail(
                f"The plugin {name} gave the jobs resources that cannot be used: {error} "
                f"Contact {context.settings.contact}."
            ) from None
        if within != wanted:
            warnings.append(
                f"The plugin {name} asked for more than the limits allow, so jobs get the limits."
            )
    return asked


@dataclass(frozen=True)
class Outcome:
    text: str
    next_action: bool = False
    """Whether Celery should go on with the chain that the message holds."""
    retry_in: float | None = None
    error: TaskWorkerError | None = None
    ended: Record | None = None
    """The record, if the action did its work and that ended the task."""


def run_step(services: Services, action: str, name: str, turn: int) -> Outcome:
    bound = structlog.contextvars.bound_contextvars(task=name, action=action, attempt=None)
    with bound, holding_task_lines() as lines:
        try:
            lease = Lease.claim(services.store, services.settings.engine.lease_s, name, action, turn, lines)
            before = lease.record
            with lease.renewed():
                outcome = _StepRun(services, action, lease).run_unless_redis_fails()
            if matters_to_readers(before, lease.record):
                tell_readers(services, lease.record)
            return outcome
        except LeaseLost as lost:
            get_logger().debug("Dropped a message", why=str(lost))
            return Outcome(f"dropped: {lost}")
        finally:
            if lines:
                services.store.append_log(name, lines)


class _StepRun:
    def __init__(self, services: Services, action: str, lease: Lease) -> None:
        assert lease.record.step
        self._services = services
        self._settings = services.settings
        self._action = action
        self._lease = lease
        self._step = lease.record.step
        self._log = get_logger()
        self._started = time.monotonic()
        structlog.contextvars.bind_contextvars(attempt=self._step.attempt + 1)

    def run_unless_redis_fails(self) -> Outcome:
        try:
            return self._run()
        except RedisError as error:
            note = f"{self._action} will try again. {trouble(error)}"
            with suppress(RedisError):  # if this gets through, the error does not count as a crash
                self._lease.update(lambda record: steps.park(record, note, 1))
            raise

    def _run(self) -> Outcome:
        if self._step.crashes >= self._settings.engine.max_crashes:
            crashed = f"{self._action} was started {self._step.crashes} times, and each time its worker died."
            return self._out_of_attempts(crashed)
        name = self._lease.record.name
        try:
            request = self._services.store.request(name)
            context = Context(
                request, self._lease, self._services.artifacts.of(name), self._services, self._log
            )
            done = run_action(self._services.plugin(ACTIONS, self._action), context)
            if done.new_round and not self._may_store(jobs := len(done.new_round[1])):
                return self._wait_for_room(f"Redis has too little memory left for {jobs:,} more job(s).")
            return self._done(done, context)
        except Busy as busy:
            return self._put_off(busy)
        except Wait as wait:
            return self._wait(str(wait), wait.seconds, wait.code)
        except Retry as error:
            if isinstance(error, StoreFull) and clock.now() < self._lease.record.expires:
                return self._wait_for_room(str(error))
            return self._retry(error, transient=True)
        except TaskWorkerError as error:
            return self._give_up(error)
        except (LeaseLost, RedisError):
            raise
        except Exception as error:
            self._log.exception("Unexpected error")
            return self._retry(Retry(f"Unexpected {type(error).__name__}: {error}"), transient=False)

    def _may_store(self, jobs: int) -> bool:
        """At the end of its life a task waits no longer: it starts no more jobs, and has to end."""
        has_expired = clock.now() >= self._lease.record.expires
        return has_expired or FreeSpace(self._services.redis, self._settings).fits(jobs)

    def _wait_for_room(self, why: str) -> Outcome:
        """Not a retry, since an operator takes longer to make room than the retries last."""
        seconds = min(steps.KEEP_ASKING_S, self._settings.engine.cleanup_interval_s)
        return self._wait(f"{self._action} waits for room. {why}", seconds)

    def _finish(self, outcome: str, change: Change, nodes: Mapping[int, Nodes] | None = None) -> Record:
        timing = counted(self._action, outcome, time.monotonic() - self._started)
        return self._lease.update(change, nodes=nodes, also=timing)

    def _done(self, done: Done, context: Context) -> Outcome:
        for warning in done.warnings:
            self._log.warning(warning)
        self._log.info(done.summary)
        next_action = not isinstance(done, End | NextRound) and len(self._step.actions) > 1

        rounds = divided(context, *done.new_round) if done.new_round else []
        done = dataclasses.replace(done, new_round=rounds[0] if rounds else None)

        def advance(record: Record) -> Record:
            record = done.applied_to(record).with_event(f"{self._action}: {done.summary}")
            record = replace(record, rounds=(*record.rounds, *(waiting for waiting, _ in rounds[1:])))
            if next_action:
                return steps.begin(record, self._step.command, self._settings, self._step.actions[1:])
            if isinstance(done, NextRound):
                actions = self._services.dispatcher.actions_for(Command.RESUBMIT, context.request)
                return steps.begin(record, Command.RESUBMIT, self._settings, actions)
            if not isinstance(done, End):
                return steps.follow(record, self._settings)
            if record.live_rounds:
                raise Fail(f"{self._action} tried to end the task while a round was live.")
            return (
                steps.repeat(record, self._settings)
                if self._lease.was_woken(record)
                else steps.end(record, done.status)
            )

        record = self._finish("done", advance, {round_.number: nodes for round_, nodes in rounds})
        if not next_action:
            self._services.dispatcher.publish(record)
        return Outcome(done.summary, next_action=next_action, ended=record if record.ended else None)

    def _wait(self, note: str, seconds: float | None, code: str = "") -> Outcome:
        if note != self._lease.record.note:
            self._log.info(note)
        record = self._finish(
            "wait",
            lambda record: (
                steps.repeat(record, self._settings)
                if self._lease.was_woken(record)
                else steps.park(record, note, seconds, code)
            ),
        )
        self._services.dispatcher.publish(record)
        return Outcome(f"waiting: {note}")

    def _put_off(self, busy: Busy) -> Outcome:
        def parked(record: Record) -> Record:
            record = steps.park(record, str(busy), busy.seconds, busy.code)
            assert record.step
            counters = {name: getattr(self._step, name) for name in ("attempt", "schedd_attempts", "crashes")}
            return replace(record, step=replace(record.step, **counters))

        self._finish("wait", parked)
        return Outcome(f"waiting: {busy}")

    def _retry(self, error: Retry, *, transient: bool) -> Outcome:
        policy = self._settings.retry_policy(self._action)
        round_ = self._lease.record.unsent_round
        if (
            error.schedd
            and round_
            and round_.schedd == error.schedd
            and self._step.command is not Command.KILL
        ):
            return self._retry_schedd(error, error.schedd, round_.number, round_.tries)
        attempt = self._step.attempt - self._step.schedd_attempts
        if attempt < policy.max_retry:
            seconds = policy.retry_interval[attempt]
            note = self._announce_retry(error, seconds)
            self._finish("retry", lambda record: steps.retry_in(record, seconds, note, self._settings))
            return Outcome(str(error), retry_in=seconds, error=error)
        record = self._lease.record
        goes_on = steps.is_following(record, self._settings) or steps.outwaits_outages(record)
        if transient and (goes_on or self._step.command is Command.KILL):
            # Never give up here: that would leave running jobs that nobody follows.
            return self._wait(f"{self._action} keeps trying: {error}", steps.KEEP_ASKING_S)
        last = str(error).rstrip(".")
        return self._out_of_attempts(f"{self._action} failed {attempt + 1} time(s). The last error: {last}.")

    def _out_of_attempts(self, how: str) -> Outcome:
        error = Fail(f"{how} Contact {self._settings.contact}.")
        if self._step.command is not Command.KILL and not steps.is_following(
            self._lease.record, self._settings
        ):
            return self._give_up(error)
        self._log.error(str(error))
        self._finish("failed", lambda record: steps.stall(record, str(error)))
        return Outcome(str(error), error=error)

    def _retry_schedd(self, error: Retry, schedd: str, number: int, tries: int) -> Outcome:
        """Tries are counted per schedd. When they are used up, the action moves on or fails."""
        policy = self._settings.retry_policy(self._action)
        used_up = tries >= policy.max_retry
        seconds = 0 if used_up else policy.retry_interval[tries]
        note = self._announce_retry(error, seconds)
        stats = self._services.stats.failure(schedd, str(error), self._lease.record.name)
        self._log.info("ScheddStats", schedd=schedd, summary=stats.summary)

        def count(record: Record) -> Record:
            exhausted = record.rounds[number].exhausted
            if used_up and schedd not in exhausted:
                exhausted = (*exhausted, schedd)
            record = record.with_round(number, tries=tries + 1, exhausted=exhausted)
            record = steps.with_schedd_error(record, schedd, str(error))
            return steps.retry_in(record, seconds, note, self._settings, at_schedd=True)

        self._finish("retry", count)
        return Outcome(str(error), retry_in=seconds, error=error)

    def _announce_retry(self, error: Retry, seconds: float) -> str:
        when = time.strftime("%H:%M:%S UTC", time.gmtime(clock.now() + seconds))
        note = f"{self._action} will try again at {when}: {error}"
        self._log.warning(note)
        return note

    def _give_up(self, error: TaskWorkerError) -> Outcome:
        refused = isinstance(error, Refuse)
        self._log.error(str(error))
        record = self._finish(
            "refused" if refused else "failed",
            lambda record: steps.give_up(record, str(error), self._settings, refused=refused),
        )
        self._services.dispatcher.publish(record)
        return Outcome(str(error), error=error)
