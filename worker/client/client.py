"""The class Client. Slow imports are inside the methods, so that `taskworker status` starts quickly."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from worker.client import names
from worker.client.campaign import Campaign
from worker.client.connection import Connection
from worker.client.following import changes
from worker.client.names import JobIds
from worker.client.view import TaskView, view_of
from worker.errors import Fail, Refuse, quoted
from worker.model.base import replace
from worker.model.dataset import some_of
from worker.model.jobs import JobState
from worker.model.record import Record
from worker.model.request import ResubmitRequest
from worker.model.waiting import INPUT_FAILED
from worker.store import campaigns
from worker.store.campaigns import Sample
from worker.store.recoveries import recoveries_of, with_recoveries

if TYPE_CHECKING:
    from worker.client.fetch import Fetched
    from worker.client.submission import CheckedFile, Submission
    from worker.model.ledger import LumiReport
    from worker.results.outputs import Outputs

PathName = str | os.PathLike[str]
Sites = str | Iterable[str] | None


M = TypeVar("M", bound=Callable[..., Any])


def _for_campaigns_too(*, own: bool = False) -> Callable[[M], M]:
    """For a campaign's name, call Campaign's method of the same name. `own` is as for `Client.find`."""

    def extend(method: M) -> M:
        @wraps(method)
        def either(self: "Client", task: PathName, *args: Any, **kwargs: Any) -> Any:
            if names.is_campaign(name := self.find(task, own=own)):
                return getattr(Campaign(self, name), method.__name__)(*args, **kwargs)
            return method(self, name, *args, **kwargs)

        return cast(M, either)

    return extend


class Client(Connection):
    """Submits, follows, resubmits, kills and fetches tasks; client.md shows how.

    By default it uses the same settings as `taskworker`, and prints warnings to standard error. As in the
    commands, any unambiguous part of a task's name will do. A bad request raises Refuse.
    Given a campaign's name, a method returns what that of `Campaign` does.
    """

    def _also(self, record: Record) -> Record:
        """A further change in the write of each kill and resubmission. Flower signs the timeline with it."""
        return record

    def find(self, task: PathName, user: str | None = None, *, own: bool = False) -> str:
        """Return a task's full name, given a part of that name or a CRAB project folder; or a campaign's.

        With `own` and no `user`, a part matches only your own tasks. Methods that change a task set `own`.
        """
        self._catch_up()
        store, typed = self.services.store, os.fspath(task)
        name = names.find_campaign(store, typed, user, own=own) or names.find(store, typed, user, own=own)
        self.has_workers()
        return name

    def campaign(self, name: str) -> Campaign:
        """Return a campaign. Its methods are those of the Client, with the types that they have for one."""
        if not names.is_campaign(whole := self.find(name)):
            raise Refuse(f"{quoted(name)} is a task, and not a campaign.")
        return Campaign(self, whole)

    def samples_of(self, name: str) -> dict[str, str]:
        """Return the first task of each sample of one of your campaigns, and nothing for any other name."""
        self._catch_up()
        return names.samples_of(self.services.store, name)

    def tasks(
        self, user: str | None = None, statuses: Iterable[str] = (), limit: int = 0, parts: Iterable[str] = ()
    ) -> list[Record]:
        """Return tasks, newest first. A `limit` of 0 returns all. With `parts`, a name must contain one."""
        self.has_workers()
        return names.search(self.services.store, user, list(statuses), limit, list(parts))

    def submit(
        self, task: object, overrides: Mapping[str, object] | None = None, *, again: Iterable[str] = ()
    ) -> str:
        """Check and enqueue a task file, a dict of its sections or a CRAB configuration. Return the name.

        `overrides` replace the task's own values, as in `{"Data.unitsPerJob": 5}`. Of a campaign, only the
        new samples are submitted, and those in `again`.
        """
        from worker.client.submission import Submission

        with ExitStack() as scratch:
            settings, samples = self.settings_for_jobs(), [again] if isinstance(again, str) else [*again]
            files = Submission([task], settings, scratch, self.samples_of, overrides=overrides, again=samples)
            [file] = files.files
            self.enqueue(files, file)
        if file.passed_over:
            self.warn(f"Passed over, since they were submitted before: {some_of(file.passed_over)}.")
        self.hand_over(*file.added.values())
        return file.name

    def enqueue(self, submission: "Submission", file: "CheckedFile") -> None:
        """Enqueue a file that has been checked. The commands use this to check several files first."""
        try:
            submission.enqueue(file, self.services, self.warn)
        finally:
            if file.added:
                self._remember_pool()
        if not self._background:
            self.has_workers()

    @_for_campaigns_too()
    def status(self, task: PathName) -> TaskView:
        """Return the task with its jobs."""
        return view_of(self.services, self.find(task))

    def follow(self, *tasks: PathName, timeout_s: float | None = None) -> Iterator[Record]:
        """Yield each task's record now and whenever it changes, until all have ended. Raises TimeoutError."""
        found = [self.find(task) for task in tasks]
        if any(map(names.is_campaign, found)):
            return self.follow_samples(partial(names.samples_in, self.services.store, found), timeout_s)
        return self._follow(found, timeout_s, lambda record: record.ended)

    def follow_samples(
        self, read: Callable[[], Iterable[Sample]], timeout_s: float | None = None
    ) -> Iterator[Record]:
        """Like `follow`, until no sample can go on. `read` is called again for tasks that have been added."""
        started = time.monotonic()
        tasks = [task for sample in read() for task in (*sample.tasks, *sample.merges)]
        while tasks:
            left_s = timeout_s and timeout_s - (time.monotonic() - started)
            is_over = partial(campaigns.is_over, self.services.store)
            yield from self._follow([task.name for task in tasks], left_s, is_over)
            tasks = [task for sample in read() for task in sample.live]

    def _follow(
        self, tasks: Iterable[PathName], timeout_s: float | None, is_over: Callable[[Record], bool]
    ) -> Iterator[Record]:
        def between_polls() -> None:
            self.each_poll()
            self.has_workers()
            if timeout_s is not None and time.monotonic() - started > timeout_s:
                raise TimeoutError(f"Not all tasks have ended within {timeout_s:g} s.")

        started = time.monotonic()
        return changes(self.services.store, [self.find(task) for task in tasks], between_polls, is_over)

    @_for_campaigns_too()
    def wait(self, task: PathName, timeout_s: float | None = None, job_ids: JobIds = None) -> TaskView:
        """Wait until the task has ended, in whatever status, or until `job_ids` have. Return the task.

        Without `job_ids`, also wait for its merge, as long as that can go on.
        """
        name = self.find(task)

        def is_over(record: Record) -> bool:
            """A job can be still transferring its files after its task was killed."""
            return record.ended and (job_ids is None or not record.files_on_their_way)

        started = time.monotonic()
        said = ""
        for record in self._follow([name], timeout_s, is_over):
            if record.step and record.step.wait_code == INPUT_FAILED and record.note != said:
                self.warn(said := record.note)
            if job_ids is not None:
                view = view_of(self.services, name)
                if all(view.jobs[job_id].state.final for job_id in names.job_ids(job_ids, view)):
                    return view
        view = view_of(self.services, name)
        if job_ids is not None or not view.merges:
            return view
        left_s = timeout_s and timeout_s - (time.monotonic() - started)
        merges = [merge.name for merge in view.merges]
        for _ in self._follow(merges, left_s, partial(campaigns.is_over, self.services.store)):
            pass
        return view_of(self.services, name)

    @_for_campaigns_too(own=True)
    def resubmit(
        self,
        task: PathName,
        job_ids: JobIds = None,
        *,
        memory_mb: int | None = None,
        runtime_min: int | None = None,
        priority: int | None = None,
        whitelist: Sites = None,
        blacklist: Sites = None,
        disk_mb: int | None = None,
        force: bool = False,
        send_files: bool = False,
    ) -> tuple[str, ...]:
        """Run failed and killed jobs again, and return their ids. Omitted options keep their values.

        Input that finished jobs have left unread is tried again too. With `force`, the finished ones among
        `job_ids` run again. `send_files` sends the task's script and input files as they now are on disk.
        A task that never got as far as running starts again from the beginning. If the task lacks
        nothing and no jobs are named, its merge is resubmitted.
        """
        from worker.client.chained import lacks_nothing, revive_merge, to_mend
        from worker.client.changed_files import repacked_sandbox
        from worker.engine.outcome import update_from_ledger
        from worker.results.output_folder import claim

        self.settings_for_jobs()
        view = self.status(self.find(task, own=True))
        if revive_merge(self.services, view.record) and job_ids is None and lacks_nothing(view):
            self.hand_over(view.record.name)
            return ()
        if job_ids is None and view.merges:
            view = self.status(to_mend(self.services, view))
        if view.record.ended and view.ledger:
            update_from_ledger(self.services, view.ledger)
            view = view_of(self.services, view.record.name)
        before, commands = view.record, self.services.commands
        request = _resubmit_request(
            names.job_ids(job_ids, view), memory_mb, disk_mb, runtime_min, priority, whitelist, blacklist
        )
        claim(self.services, self.services.store.request(before.name), is_new=False)
        if view.never_started:
            if request != ResubmitRequest() or force or send_files:
                raise Refuse(
                    "The task was never submitted. Resubmit it without options, or submit a new one."
                )
            commands.restart(before.name, self._also)
            self.hand_over(before.name)
            return ()
        stored = self.services.artifacts.of(before.name)
        sandbox = repacked_sandbox(self.services, before, stored, self.warn, send=send_files)
        record = commands.resubmit(before.name, replace(request, force=force, sandbox=sandbox), self._also)
        for warning in record.warnings:
            if warning not in before.warnings:
                self.warn(warning)
        self.hand_over(record.name)
        return record.resubmits[-1].job_ids if record.resubmits else ()

    @_for_campaigns_too(own=True)
    def recover(
        self,
        task: PathName,
        *,
        units_per_job: int | None = None,
        memory_mb: int | None = None,
        runtime_min: int | None = None,
        priority: int | None = None,
        whitelist: Sites = None,
        blacklist: Sites = None,
        disk_mb: int | None = None,
        send_files: bool = False,
        exclude_files: str | Iterable[str] = (),
        merge_command: str | Iterable[str] | None = None,
    ) -> str:
        """Submit the work that an ended task has not done as a new task. Return the new name.

        The missing files that `exclude_files` fits are given up, as with Data.excludeFiles. If the task
        lacks nothing, its merge is recovered, and `merge_command` takes the place of Merge.command.
        """
        from worker.client.chained import lacks_nothing, revive_merge, to_mend
        from worker.client.recovery import recover

        request = _resubmit_request((), memory_mb, disk_mb, runtime_min, priority, whitelist, blacklist)
        self.settings_for_jobs()
        view = self.status(self.find(task, own=True))
        merge = view.record.merged_as if merge_command is None and lacks_nothing(view) else None
        if merge and revive_merge(self.services, view.record):
            self.hand_over(merge)
            return merge
        if view.merges:
            view = self.status(to_mend(self.services, view))
        name = recover(
            self.services,
            view,
            request,
            self.warn,
            units_per_job=units_per_job,
            send_files=send_files,
            exclude_files=[exclude_files] if isinstance(exclude_files, str) else exclude_files,
            merge_command=merge_command,
        )
        revive_merge(self.services, view.record)
        self.hand_over(name)
        return name

    @_for_campaigns_too(own=True)
    def kill(
        self, task: PathName, job_ids: JobIds = None, *, reason: str | None = None, transfers: bool = False
    ) -> Record:
        """Stop a task with its recoveries and merge, or only some of its jobs. `reason` becomes a warning.

        Jobs that have succeeded are left alone, unless `transfers` cancels their pending transfers.
        """

        def with_reason(record: Record) -> Record:
            record = self._also(record)
            if not reason:
                return record
            record = record.with_event(f"The reason given for the kill: {reason[:1000]}")
            return record.with_warnings([reason[:1000]], until_resubmit=True)

        name, commands = self.find(task, own=True), self.services.commands
        if job_ids is not None:
            ids = names.job_ids(job_ids, self.status(name))
            return commands.kill_jobs(name, ids, with_reason, transfers=transfers)
        if transfers:
            raise Refuse("--transfers needs --jobids, to name the jobs whose outputs are to be given up.")
        record = commands.kill(name, with_reason)
        store = self.services.store
        others = [*recoveries_of(store, record)]
        for merge in store.get_many(filter(None, [record.merged_as])):
            others += with_recoveries(store, merge)
        for running in (one for one in others if not one.ended):
            commands.kill(running.name, with_reason)
        self.hand_over(name)
        return record

    def result_of(self, task: PathName, *, unmerged: bool = False) -> str:
        """Return the task whose files are this one's outputs: its merge if it has one, unless `unmerged`."""
        record = self.services.store.require(self.find(task))
        if unmerged or not record.merged_as:
            return record.name
        if not self.services.store.exists(record.merged_as):
            raise Fail(f"The task's merge was not submitted. `taskworker resubmit {record.name}` adds it.")
        return record.merged_as

    @_for_campaigns_too()
    def outputs(self, task: PathName, *, verify: bool = False, unmerged: bool = False) -> "Outputs":
        """Return the accepted `outputs` of a task and its recoveries, `complete`, and what is `missing`.

        `verify` checks each output's size and checksum. The job of a bad one fails, and can be resubmitted.
        A task with a merge gives the merged files, unless `unmerged`.
        """
        from worker.results.outputs import outputs_of

        return outputs_of(self.services, self.result_of(task, unmerged=unmerged), verify=verify)

    @_for_campaigns_too()
    def fetch(
        self,
        task: PathName,
        out: PathName = ".",
        job_ids: JobIds = None,
        *,
        apart: bool = False,
        unmerged: bool = False,
    ) -> "Fetched":
        """Write the accepted outputs of a task and its recoveries. Warns of those that are lost or damaged.

        With `apart` they go to a folder of the task's own within `out`, unless they are in `out` already.
        A task with a merge gives the merged files, unless `unmerged` or `job_ids` ask for the others.
        """
        from worker.client.fetch import save_outputs

        name = self.result_of(task, unmerged=unmerged or job_ids is not None)
        ids = () if job_ids is None else names.job_ids(job_ids, view_of(self.services, name))
        fetched = save_outputs(self.services, name, Path(out), ids, apart=apart)
        return self._warn_about(fetched, fetched.folder if apart else out)

    @_for_campaigns_too()
    def fetch_logs(self, task: PathName, out: PathName = ".", job_ids: JobIds = None) -> "Fetched":
        """Write the task's log, DAGMan's files, each attempt's log, and the logs of running `job_ids`."""
        from worker.client.fetch import save_logs, save_running_log

        view = self.status(task)
        ids = names.job_ids(job_ids, view)
        fetched = self._warn_about(save_logs(self.services, view, Path(out), ids), out)
        for job in (view.jobs[job_id] for job_id in ids):
            if job.state is JobState.RUNNING:
                save_running_log(fetched, job, self.log(view.record.name, job.id))
        return fetched

    def _warn_about(self, fetched: "Fetched", out: PathName) -> "Fetched":
        if fetched.folder != Path(out):
            why = f"{out} holds other files of the same names, or a folder for this task"
            self.warn(f"{why}, so this task's are in {fetched.folder}.")
        for what, damage in fetched.damaged.items():
            self.warn(f"{'Job ' * what[0].isdigit()}{what[0].upper()}{what[1:]}: {damage}")
        for path in fetched.changed:
            self.warn(
                f"{path} no longer counts, since its job has run again or failed. It was changed after it "
                "was fetched, so it was left there. Remove it, or the folder holds its data twice."
            )
        if fetched.removed:
            stale = some_of([str(path) for path in fetched.removed])
            self.warn(f"Removed {stale}: the jobs that made these files have since run again or failed.")
        return fetched

    def log(self, task: PathName, job_id: str | int | None = None) -> str:
        """Return the task's own log, or that of a job's latest attempt, also while it runs."""
        from worker.results.logs import job_log

        if job_id is None:
            return self.services.store.log(names.one_task(self.find(task)))
        view = self.status(names.one_task(self.find(task)))
        return job_log(self.services, view.record.name, view.jobs[_one_job(job_id, view)])

    def follow_log(self, task: PathName, job_id: str | int) -> Iterator[str]:
        """Yield a job's log piece by piece, until the job has ended."""
        from worker.results.logs import follow_log

        task = names.one_task(self.find(task))
        view = self.status(next(r for r in self.follow(task) if r.rounds or r.ended).name)
        return follow_log(self.services, view.record.name, _one_job(job_id, view), self.warn, self._catch_up)

    @_for_campaigns_too()
    def report(self, task: PathName, *, only_failed: bool = False) -> "LumiReport":
        """Return the `processed` and the `missing` lumis as masks, the `missing_files` and the `events`."""
        from worker.model.ledger import lumi_report
        from worker.store.ledger import ledger_of

        return lumi_report(ledger_of(self.services, self.find(task)), only_failed=only_failed)


def _one_job(job_id: str | int, view: TaskView) -> str:
    first, *others = names.job_ids([job_id], view)
    if others:
        raise Refuse(f"Name one job, not {job_id}.")
    return first


def _resubmit_request(
    ids: tuple[str, ...],
    memory: int | None,
    disk: int | None,
    runtime: int | None,
    priority: int | None,
    *lists: Sites,
) -> ResubmitRequest:
    white, black = (
        None if sites is None else tuple(re.findall(r"[^,\s]+", sites) if isinstance(sites, str) else sites)
        for sites in lists
    )
    return ResubmitRequest(
        job_ids=ids,
        memory_mb=memory,
        disk_mb=disk,
        runtime_min=runtime,
        priority=priority,
        whitelist=white,
        blacklist=black,
    )
