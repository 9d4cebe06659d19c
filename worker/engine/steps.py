"""How a record moves from one step to the next. Pure functions, applied under compare-and-set."""

from worker import clock
from worker.model.base import replace
from worker.model.record import Record, RoundState, Step
from worker.model.states import Command, Status
from worker.model.waiting import Waiting, with_wait_reason
from worker.settings import Settings

MAX_ERRORS_KEPT = 20
KEEP_ASKING_S = 60
STOPPED = "The task was stopped."


def begin(record: Record, command: Command, settings: Settings, actions: tuple[str, ...] = ()) -> Record:
    """Make a new step due. The step that was running or queued before can no longer write."""
    turn = record.turns + 1
    step = Step(command=command, turn=turn, actions=actions, overdue=clock.now() + settings.engine.grace_s)
    return replace(record, step=step, turns=turn, note="")


def follow(record: Record, settings: Settings) -> Record:
    """Go to the chain's last action, which waits for the jobs and decides on further rounds."""
    return begin(record, Command.RESUBMIT, settings, settings.chains.resubmit[-1:])


def is_following(record: Record, settings: Settings) -> bool:
    return record.step is not None and record.step.actions[:1] == settings.chains.resubmit[-1:]


def wake(record: Record, settings: Settings) -> Record:
    """Tell the task that something has happened. A parked step becomes due, and must be published."""
    step = record.step
    if step and step.parked:
        step = replace(step, parked=False, due=0, overdue=clock.now() + settings.engine.grace_s)
    return replace(record, news=record.news + 1, step=step)


def wake_for_files(record: Record, settings: Settings) -> Record:
    """Wake the task when files have arrived, if they were the last or a later stage depends on them."""
    matters = not record.files_on_their_way or record.rounds[0].stage != "jobs"
    return wake(record, settings) if matters and not record.ended else record


def repeat(record: Record, settings: Settings) -> Record:
    """Run the present action again, because the task was woken while it ran."""
    assert record.step
    step = replace(_recovered(record.step), turn=record.turns + 1, parked=True)
    return wake(replace(record, step=step, turns=step.turn), settings)


def _recovered(step: Step) -> Step:
    """Reset the step's counts of errors. It can last for weeks, so only errors in a row count."""
    return replace(step, lease_until=None, attempt=0, schedd_attempts=0, crashes=0, stalled=False)


def stall(record: Record, reason: str) -> Record:
    """Retry every minute, without limit. Giving up would remove healthy jobs, or stop following them."""
    parked = park(record, f"{reason} No job is harmed; this is tried again every minute.", KEEP_ASKING_S)
    assert parked.step
    return replace(parked, step=replace(parked.step, stalled=True))


def park(record: Record, note: str, seconds: float | None, code: str = "") -> Record:
    assert record.step
    overdue = None if seconds is None else clock.now() + seconds
    step = replace(_recovered(record.step), parked=True, overdue=overdue, wait_code=code)
    return replace(record if note == record.note else record.with_event(note), step=step, note=note)


def retry_in(
    record: Record, seconds: float, note: str, settings: Settings, *, at_schedd: bool = False
) -> Record:
    assert record.step
    due = clock.now() + seconds
    step = replace(
        _recovered(record.step),
        attempt=record.step.attempt + 1,
        schedd_attempts=record.step.schedd_attempts + at_schedd,
        wait_code="",
        due=due,
        overdue=due + settings.engine.grace_s,
    )
    return replace(record.with_event(note), step=step, note=note)


def with_dag_slot(record: Record, number: int, schedd: str) -> Record:
    """Give a round a DAG slot at a schedd, and take the task out of the queues. Write it with a DagSlot."""
    return replace(record.with_round(number, schedd=schedd, tries=0), waiting_for=(), waiting_since=None)


def with_schedd_error(record: Record, schedd: str, error: str) -> Record:
    errors = (*record.schedd_errors.get(schedd, ()), error[:500])[-MAX_ERRORS_KEPT:]
    return replace(record, schedd_errors={**record.schedd_errors, schedd: errors})


def end(record: Record, status: Status) -> Record:
    """End the task. `kill` is cleared if it ends as FAILED, since then no user asked for the kill."""
    kill = None if status is Status.FAILED else record.kill
    ended = replace(record, status=status, step=None, kill=kill, note="", idle_reason="", resubmits=())
    return with_wait_reason(ended, Waiting.FAULT, "").with_event(f"The task is {status}.")


def stop(record: Record, ending: Status, settings: Settings) -> Record:
    """Switch to the KILL chain.

    No DAG can be committed afterwards, since the running step loses its lease.
    """
    stopped = replace(cancel_waiting(cancel_planned(record, STOPPED), STOPPED), kill=ending, resubmits=())
    return begin(replace(stopped, killed_at=clock.now(), dag_was_removed=False), Command.KILL, settings)


def cancel_planned(record: Record, reason: str) -> Record:
    for round_ in record.rounds:
        if round_.state is RoundState.PLANNED:
            record = record.without_token(round_.number)
            record = record.with_round(round_.number, state=RoundState.CANCELLED, reason=reason)
    return replace(record, waiting_for=(), waiting_since=None)


def cancel_waiting(record: Record, reason: str) -> Record:
    for round_ in record.waiting_rounds:
        record = record.with_round(round_.number, state=RoundState.CANCELLED, reason=reason)
    return record


def outwaits_outages(record: Record) -> bool:
    """Whether the round in preparation continues a large task, and so is tried for all of the task's life.

    If it were given up, each waiting round would be given up after it.
    """
    round_ = record.unsent_round
    return bool(round_ and round_.part) and record.status is Status.SUBMITTED and clock.now() < record.expires


def give_up(record: Record, reason: str, settings: Settings, *, refused: bool = False) -> Record:
    """Handle a step that cannot be done. A task never ends while one of its rounds may be live."""
    assert record.step
    failed = record.with_event(reason).with_failure(reason)
    if record.step.command is Command.KILL:
        return end(failed, Status.KILLFAILED)
    unresolved = any(round_.state is RoundState.COMMITTED for round_ in record.rounds)
    if record.status is Status.SUBMITTED and not unresolved and not is_following(record, settings):
        # Only the new round is lost; the jobs of earlier ones go on.
        warned = failed.with_warnings([f"A new round was not started: {reason}"], until_resubmit=True)
        return follow(cancel_planned(warned, reason), settings)
    if record.live_rounds and all(round_.unsent for round_ in record.live_rounds):
        return stop(failed, Status.FAILED, settings)
    if record.live_rounds:
        return stall(record, reason)
    failed = cancel_waiting(cancel_planned(failed, reason), reason)
    if record.status is Status.SUBMITTED:
        return end(failed, Status.FAILED)
    return end(failed, Status.SUBMITREFUSED if refused else Status.SUBMITFAILED)
