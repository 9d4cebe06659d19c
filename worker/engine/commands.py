"""The commands that users and front ends can give. Each writes to the record once, then wakes the task."""

from collections.abc import Callable, Sequence

from worker import clock
from worker.contracts.services import Dispatcher, FolderTaken, NameTaken
from worker.contracts.storage import Write
from worker.engine import steps
from worker.engine.admission import admitted, check_access
from worker.engine.reruns import with_killed, with_own_jobs, with_resubmit_request, with_unread_input
from worker.engine.waiting_rounds import without_unwanted_jobs
from worker.errors import Refuse, quoted
from worker.model.base import DAY, replace
from worker.model.history import JobHistory, job_histories
from worker.model.jobs import JobState
from worker.model.record import Change, Record, RoundState
from worker.model.request import LOCAL, TASK_NAME, ResubmitRequest, Submitter, TaskRequest, merge_name
from worker.model.states import NOTHING_RUNS, Command, Status
from worker.settings import Settings
from worker.store.recoveries import has_taken_over
from worker.store.space import FreeSpace
from worker.store.task_jobs import TaskJobs
from worker.store.tasks import TaskStore


def _unchanged(record: Record) -> Record:
    return record


def new_record(request: TaskRequest, settings: Settings) -> Record:
    now = clock.now()
    return Record(
        name=request.name,
        user=request.user.name,
        origin=request.origin,
        label=request.label and replace(request.label, claim=""),
        input_task=request.data.input_task,
        merged_as=merge_name(request.name) if request.merge else None,
        created=now,
        expires=now + settings.limits.lifetime_days * DAY,
        groups=settings.access.groups.get(request.user.name, ()),
    ).with_warnings(request.warnings)


class Commands:
    """Every command may raise Refuse.

    `also` is a further change that goes into the same write. It may raise to cancel the command.
    """

    def __init__(
        self,
        settings: Settings,
        store: TaskStore,
        dispatcher: Dispatcher,
        check_sites: Callable[[Sequence[str], Sequence[str]], None],
        room: FreeSpace,
        deciding: Callable[[], Settings] | None = None,
    ) -> None:
        self._deciding = deciding or (lambda: settings)
        self._store = store
        self._dispatcher = dispatcher
        self._check_sites = check_sites
        self._room = room

    @property
    def _settings(self) -> Settings:
        """The workers' settings. A client reads them from Redis each time."""
        return self._deciding()

    def submit(
        self, request: TaskRequest, also: Change = _unchanged, recovers: Record | None = None
    ) -> Record:
        """Store a new task and start it. The request's artifacts must be in the store already.

        For a recovery, `recovers` is the ended task's record as it was when the missing input was worked out.
        """
        settings, dispatcher = self._settings, self._dispatcher
        checked = admitted(request, settings)
        if (source := request.data.input_task) and self._store.require(source).user != request.user.name:
            raise Refuse(f"Data.inputTask: {source} is not a task of {request.user.name}.")
        self._room.check()
        # A client stores the request unchanged. The worker that starts the chain applies the limits.
        stored, actions = (
            (checked, dispatcher.actions_for(Command.SUBMIT, checked))
            if dispatcher.in_worker
            else (request, ())
        )
        record = new_record(checked, settings).with_event("The task was accepted.")
        record = replace(record, recovers=recovers.name if recovers else None)
        record = steps.begin(record, Command.SUBMIT, settings, actions)
        if recovers and request.only_excludes:
            record = steps.end(record, Status.COMPLETED)
        record = self._accept(also(record), stored, recovers)
        dispatcher.publish(record)
        return record

    def _accept(self, record: Record, request: TaskRequest, recovers: Record | None) -> Record:
        while not self._store.exists(record.name):
            try:
                recovered = recovers and self._mark_recovered(recovers, record.name)
                if stored := self._store.accept(record, request, recovered):
                    return stored
            except FolderTaken:
                # If the task exists now, another copy of this request was stored first.
                if not self._store.exists(record.name):
                    raise
        raise NameTaken(record.name)

    def _mark_recovered(self, seen: Record, recovery: str) -> Record:
        record = self._store.require(seen.name)
        if not record.ended or record.turns != seen.turns:
            raise Refuse("The task has been resubmitted or killed meanwhile. Nothing was recovered.")
        self.require_not_recovered(record)
        return replace(record, recovered_as=recovery).with_event(f"What is missing goes to {recovery}.")

    def refuse(self, name: str, user: str, origin: str, reason: str, also: Change = _unchanged) -> Record:
        """Store a task as SUBMITREFUSED, so that the refusal is reported to its front end."""
        if not TASK_NAME.fullmatch(name):
            raise Refuse(f"{quoted(name)} is not a task name.")
        request = TaskRequest(name=name, user=Submitter(name=user), origin=origin)
        record = new_record(request, self._settings).with_event(reason).with_failure(reason)
        return self._create(also(steps.end(record, Status.SUBMITREFUSED)), request)

    def resubmit(self, name: str, wish: ResubmitRequest, also: Change = _unchanged) -> Record:
        """Ask for jobs to be run again. The last of the returned record's `resubmits` lists them.

        `resubmits` is empty if the task was killed with no unfinished job. The task then just continues.
        """

        def ask(record: Record) -> Record:
            record = also(record.without_warnings(record.until_resubmit))
            self._require_resubmittable(record)
            again = () if wish.job_ids else (JobState.FAILED, JobState.KILLED)
            jobs = self._jobs(record, [*wish.job_ids, *with_unread_input(record)], *again)
            # Once its recovery has a plan, this task may still rerun jobs whose input is not in it.
            recovery_task = self._store.get(record.recovered_as) if record.recovered_as else None
            has_plan = (
                recovery_task
                and has_taken_over(recovery_task)
                and (recovery_task.rounds or recovery_task.status is Status.COMPLETED)
            )
            own = with_own_jobs(wish, record, jobs) if has_plan else None
            if own is None:
                self.require_not_recovered(record)
            self._require_unexpired(record)
            self._room.check()
            record = with_resubmit_request(record, own or wish, jobs, self._settings)
            self._check_sites(wish.whitelist or (), wish.blacklist or ())
            record = replace(record.with_failure(None), status=Status.SUBMITTED, kill=None, killed_at=None)
            record = replace(record, recovered_as=record.recovered_as if own else None, unstored_jobs="")
            if record.ended:
                return steps.begin(record, Command.RESUBMIT, self._settings)
            return steps.wake(record, self._settings)

        return self._dispatcher.update_and_wake(name, ask)

    def _require_resubmittable(self, record: Record) -> None:
        check_access(record.user, Command.RESUBMIT, self._settings)
        if record.kill and not record.ended:
            raise Refuse("The task is being stopped. It can be resubmitted once it is KILLED.")
        if record.status not in (Status.SUBMITTED, Status.FAILED, Status.COMPLETED, Status.KILLED):
            raise Refuse(f"The task is {record.status}, so it has no jobs that can be resubmitted.")
        if record.kill and not record.proceeded and self._store.request(record.name).dry_run:
            raise Refuse("The task is a dry run that was KILLED; submit a new one.")

    def _require_unexpired(self, record: Record) -> None:
        if clock.now() >= record.expires:
            raise Refuse("The task has reached the end of its life; submit a new one.")
        self._store.check_own_folder(record.name)

    def kill(self, name: str, also: Change = _unchanged, *, schedd: str | None = None) -> Record:
        """Kill a task in any status. One that has ended with nothing left to run keeps its status.

        `schedd` is where the front end has the task. Another TaskWorker may have submitted it there.
        """

        def ask(record: Record) -> Record:
            record = also(record)
            check_access(record.user, Command.KILL, self._settings)
            under_way = record.kill is Status.KILLED and not record.ended
            if under_way:
                self._store.confirm()  # the first request may have failed for want of a replica
            own = {round_.schedd for round_ in record.rounds if round_.spooled_at}
            if schedd and schedd not in own and record.status is not Status.COMPLETED:
                record = replace(record, foreign_schedd=schedd)
            elif under_way or record.status in NOTHING_RUNS:
                return record
            return steps.stop(record.with_event("A kill was asked for."), Status.KILLED, self._settings)

        return self._dispatcher.update_and_wake(name, ask)

    def kill_jobs(
        self, name: str, job_ids: Sequence[str], also: Change = _unchanged, *, transfers: bool = False
    ) -> Record:
        """Kill these jobs, whatever their state. Only a resubmit starts them again."""

        def ask(record: Record) -> Write:
            record = also(record)
            check_access(record.user, Command.KILL, self._settings)
            record = with_killed(record, job_ids, self._jobs(record, job_ids), transfers=transfers)
            # Make the next poll handle the round, even if its queue has not changed.
            for round_ in record.live_rounds:
                record = record.with_round(round_.number, seen="")
            return without_unwanted_jobs(self._store, steps.wake(record, self._settings))

        return self._dispatcher.update_and_wake(name, ask)

    def kill_unknown(self, request: TaskRequest, also: Change = _unchanged) -> Record:
        """Kill a task that only its front end knows. Its jobs are found by name at `request.schedd`."""
        if not TASK_NAME.fullmatch(request.name):
            raise Refuse(f"{quoted(request.name)} is not a task name.")
        check_access(request.user.name, Command.KILL, self._settings)
        record = new_record(request, self._settings).with_event("A kill was asked for.")
        record = self._create(also(steps.stop(record, Status.KILLED, self._settings)), request)
        self._dispatcher.publish(record)
        return record

    def proceed(self, name: str, also: Change = _unchanged) -> Record:
        """Continue a dry run."""

        def ask(record: Record) -> Record:
            record = also(record)
            self._require(record, Status.UPLOADED, "Only a dry run that has stopped can proceed")
            record = replace(
                record.with_event("The user let the dry run proceed."),
                proceeded=True,
                status=Status.NEW,
                requeued=clock.now(),
            )
            return steps.begin(record, Command.RESUBMIT, self._settings)

        return self._dispatcher.update_and_wake(name, ask)

    def restart(self, name: str, also: Change = _unchanged) -> Record:
        """Try a failed submission again from the start. None of its rounds ever ran."""

        def ask(record: Record) -> Record:
            record = also(record.without_warnings(record.until_resubmit))
            # A front end's task without rounds may have run under another TaskWorker.
            killed_early = record.status is Status.KILLED and not record.rounds and record.origin == LOCAL
            expected = Status.KILLED if killed_early else Status.SUBMITFAILED
            self._require(record, expected, "Only a failed submission can be started again")
            record = replace(record, kill=None, killed_at=None, killed_jobs="")
            abandoned = (round_.token for round_ in record.rounds if round_.watched and round_.token)
            record = replace(record, disowned_tokens=(*record.disowned_tokens, *abandoned), rounds=())
            record = replace(
                record.with_failure(None), status=Status.NEW, requeued=clock.now(), schedd_errors={}
            )
            return steps.begin(
                record.with_event("The submission starts again."), Command.SUBMIT, self._settings
            )

        return self._dispatcher.update_and_wake(name, ask)

    def abandon(self, name: str, schedd: str) -> Record:
        """Give up what a task has at a schedd that is gone for good, and run those jobs elsewhere."""

        def ask(record: Record) -> Record:
            if not (stranded := record.rounds_left_at(schedd)):
                raise Refuse(f"The task has neither a live round nor files at {schedd}.")
            reason = f"An operator gave up on schedd {schedd}."
            for round_ in stranded:
                record = record.with_round(round_.number, state=RoundState.ABANDONED, reason=reason)
            record = record.with_event(reason).with_warnings([f"{reason} Jobs that ran there may run again."])
            record = replace(record, collect_at=0)
            if record.ended:
                return record
            if record.kill:
                return steps.begin(record, Command.KILL, self._settings)
            return steps.begin(record, Command.RESUBMIT, self._settings)

        return self._dispatcher.update_and_wake(name, ask)

    def require_not_recovered(self, record: Record) -> None:
        """Refuse if the task has been recovered, since both tasks would then read the same input."""
        if not record.recovered_as:
            return
        recovery_task = self._store.get(record.recovered_as)
        if recovery_task is None or has_taken_over(recovery_task):
            raise Refuse(
                f"This task was already recovered as {record.recovered_as}. "
                "Resubmit or recover that one instead.",
                "recovered",
            )

    def _jobs(self, record: Record, ids: Sequence[str], *states: JobState) -> dict[str, JobHistory]:
        """Of a large task that runs, only those with these ids or states. Others would write meanwhile."""
        if record.is_large and not record.ended:
            return TaskJobs(self._store, record).chosen(ids, *states)
        return job_histories(record, self._store.nodes(record.name, range(len(record.rounds))))

    def _require(self, record: Record, status: Status, rule: str) -> None:
        check_access(record.user, Command.SUBMIT, self._settings)
        if record.status is not status or not record.ended:
            raise Refuse(f"{rule}; this task is {record.status}.")
        self.require_not_recovered(record)
        self._require_unexpired(record)
        self._room.check()

    def _create(self, record: Record, request: TaskRequest) -> Record:
        stored = self._store.create(Write(record, request=request))
        if stored is None:
            raise NameTaken(record.name)
        return stored
