"""Submits the task files of one command, in order. Of a campaign, only the samples that are new.

All files are checked before the first task is stored, so that after a mistake the same command can be typed
again. This module is slow to import.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from redis.exceptions import LockError

from worker.client import names
from worker.client.campaign import by_message
from worker.client.chained import check_outputs, ensure_merge, merge_request, with_input_task
from worker.client.changed_files import content_of
from worker.client.submit import Checked, Overrides, SamplesOf, check, enqueue, without_grid_sites
from worker.condor.extra_jdl import apply_to_request
from worker.contracts.storage import Artifacts
from worker.engine.campaign_view import why_lacking
from worker.engine.readers import tell_readers
from worker.errors import Refuse, TaskWorkerError, quoted, refuse_all
from worker.model.base import dump, load, replace
from worker.model.dataset import DATASET, Dataset, some_of
from worker.model.exclusion import files_fitting
from worker.model.request import TaskRequest
from worker.model.states import Status
from worker.planning import scratch_artifacts
from worker.results.output_folder import check_is_empty
from worker.services import Services
from worker.settings import Settings
from worker.stack.path_warnings import warnings_about_paths
from worker.stack.task_paths import TaskPaths
from worker.store import keys, workers
from worker.store.artifacts import FolderStore
from worker.store.campaigns import Sample, whole_name
from worker.store.chains import readers_of

LOCK_S = 20
"""A command that was killed holds up the next one for this long."""
NOTHING = "Nothing was submitted."

Warn = Callable[[str], None]


@dataclass
class CheckedFile:
    """The tasks of one file, by sample. The one task of a file without samples is under ""."""

    source: object
    tasks: Mapping[str, Checked]
    added: dict[str, str] = field(default_factory=dict)
    """The tasks that have been stored, by sample."""
    passed_over: dict[str, str] = field(default_factory=dict)
    """Likewise, those that an earlier command has stored."""

    @property
    def request(self) -> TaskRequest:
        return next(iter(self.tasks.values())).request

    @property
    def campaign(self) -> str | None:
        label = self.request.label
        return whole_name(self.request.user.name, label.campaign) if label else None

    @property
    def request_name(self) -> str:
        return self.request.label.campaign if self.request.label else names.request_name(self.request.name)

    @property
    def name(self) -> str:
        """The whole name of the campaign or the task. That of a task can change when it is stored."""
        return self.campaign or self.added.get("", self.request.name)

    @property
    def paths(self) -> TaskPaths:
        each = [task.paths for task in self.tasks.values()]
        return TaskPaths(
            found=tuple(dict.fromkeys(path for paths in each for path in paths.found)),
            missing=tuple(dict.fromkeys(name for paths in each for name in paths.missing)),
            lacks_cmssw=any(paths.lacks_cmssw for paths in each),
        )


@dataclass
class _Plan:
    """What is to be done with each sample of a file."""

    new: dict[str, TaskRequest] = field(default_factory=dict)
    replaced: dict[str, Sample] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)
    others: dict[str, Sample] = field(default_factory=dict)
    """The campaign's samples that the file does not have."""
    warnings: list[tuple[str, str]] = field(default_factory=list)
    mistakes: list[tuple[str, str]] = field(default_factory=list)


class Submission:
    """Reading the files needs Redis only for `samples_of`, so `run` can do it before it starts a stack."""

    def __init__(
        self,
        sources: Sequence[object],
        settings: Settings,
        scratch: ExitStack,
        samples_of: SamplesOf,
        *,
        overrides: Overrides | None = None,
        to_run: bool = False,
        again: Collection[str] = (),
    ) -> None:
        self.files: list[CheckedFile] = []
        self._again = {*again}
        self._names: dict[str, str] = {}
        """For the name that a task had when it was read, the name under which it is stored."""
        self._contents: dict[str, object] = {}
        self._many = len(sources) > 1
        mistakes: list[str] = []
        for source in sources:
            artifacts, folder = scratch.enter_context(scratch_artifacts())
            try:
                tasks = check(
                    source,
                    settings,
                    artifacts,
                    folder,
                    to_run=to_run,
                    overrides=overrides,
                    samples_of=cache(partial(self._samples_of, samples_of)),
                )
            except Refuse as refusal:
                if not self._many:
                    raise
                mistakes += [f"{source}: {one}" for one in refusal.each]
            else:
                self.files.append(CheckedFile(source, tasks))
        refuse_all(mistakes, NOTHING)
        if unknown := self._again - {sample for file in self.files for sample in file.tasks if sample}:
            raise Refuse(f"--again names {some_of([*map(quoted, unknown)])}, but there is no such sample.")

    def _samples_of(self, stored: SamplesOf, name: str) -> Mapping[str, str]:
        """An earlier file comes first. Its campaign may also have samples that the file no longer has."""
        files = [file for file in self.files if name in (file.request_name, file.campaign)]
        earlier = {sample: task.request.name for file in files for sample, task in file.tasks.items()}
        if not files:
            return stored(name)
        with suppress(Refuse):  # The campaign lacks a task, which the earlier file is about to give it.
            return earlier if "" in earlier else {**stored(name), **earlier}
        return earlier

    def compare(self, services: Services) -> None:
        """Refuse all files if one does not fit what is stored."""
        mistakes, seen = [], set[tuple[str, str]]()
        for file in self.files:
            plan = self._plan(services, file)
            self._names |= {file.tasks[sample].request.name: task for sample, task in plan.kept.items()}
            own = {(file.campaign, sample) for sample in file.tasks if file.campaign}
            plan.mistakes += [(sample, "An earlier file has this sample too.") for _, sample in own & seen]
            mistakes += [f"{file.source}: " * self._many + line for line in by_message(plan.mistakes)]
            seen |= own
        refuse_all(mistakes, NOTHING * (self._many or bool(seen)))

    def enqueue(self, file: CheckedFile, services: Services, warn: Warn) -> None:
        """Store and start what is new of one of the files."""
        with _alone(services, file.campaign) as keep_lock:
            plan = self._plan(services, file, is_final=True)
            refuse_all(by_message(plan.mistakes))
            warnings = [(sample, text) for sample in plan.new for text in file.tasks[sample].warnings]
            for line in (
                *by_message(warnings + plan.warnings),
                *warnings_about_paths(file.paths, services.settings),
            ):
                warn(line)
            file.passed_over = plan.kept
            self._names |= {file.tasks[sample].request.name: task for sample, task in plan.kept.items()}
            for record in services.store.get_many(plan.kept.values()):
                ensure_merge(services, record)
            if file.campaign:
                _reserve(services, file.campaign, plan, warn)
            stamp = ""
            for sample, request in plan.new.items():
                keep_lock()
                # Samples with one outputDatasetTag need a second each, and would all try the same ones.
                name = max(request.name, stamp + request.name[len(stamp) :])
                with _saying_how_far(file, sample, len(plan.new)):
                    record = enqueue(services, Checked(replace(request, name=name), file.tasks[sample].files))
                self._names[request.name] = file.added[sample] = record.name
                stamp = record.name.partition(":")[0]
                if not sample and (others := names.namesakes(services.store, record)):
                    warn(
                        f"{others[-1]} has the same requestName, and has not ended. If both do the same "
                        f"work, stop the new one with `taskworker kill {record.name}`."
                    )

    def _plan(self, services: Services, file: CheckedFile, *, is_final: bool = False) -> _Plan:
        plan = _Plan(others=services.store.campaigns.samples(file.campaign) if file.campaign else {})
        earlier = {
            t.request.name: t.request for one in self.files if one is not file for t in one.tasks.values()
        }
        for name, task in file.tasks.items():
            old, request = plan.others.pop(name, None), task.request
            try:
                if old and old.task and not old.tasks and name not in self._again:
                    why = why_lacking(services, old)
                    plan.warnings.append((name, f"{why} It is passed over, unless you add --again {name}."))
                    plan.kept[name] = old.task
                    continue
                if source := earlier.get(request.data.input_task or ""):
                    check_outputs(source, request.data.input_outputs)
                    if is_final and source.name not in self._names:
                        raise Refuse("Its Data.inputTask was not submitted.")
                    data = replace(request.data, input_task=self._names.get(source.name, source.name))
                    request = replace(request, data=data)
                else:
                    request = with_input_task(services, request)
                if old and old.task:
                    if self._keeps(services, name, old, dataclasses.replace(task, request=request), plan):
                        plan.kept[name] = old.task
                        continue
                    plan.replaced[name] = old
                for one in filter(None, (request, merge_request(request))) if name else ():
                    check_is_empty(one)
                plan.new[name] = request
            except Refuse as refusal:
                plan.mistakes.append((name, str(refusal)))
        return plan

    def _keeps(self, services: Services, name: str, old: Sample, new: Checked, plan: _Plan) -> bool:
        """Whether a sample keeps its task. Raise Refuse if it can neither do so nor get a new one."""
        if name in self._again:
            if old.live:
                raise Refuse("--again needs a sample that has ended. Kill its task first.")
            return False
        first = old.tasks[0]
        stored = services.store.request(first.name)
        changed = self._changed(services, old, stored, new)
        never_ran = not (old.live or any(task.rounds for task in old.tasks))
        if first.status is Status.SUBMITREFUSED or (
            changed and (never_ran or first.status is Status.SUBMITFAILED)
        ):
            return False
        if changed:
            raise Refuse(
                f"It was submitted with other {' and '.join(changed)}. Undo the change, take the sample "
                "out of the file, or choose another General.requestName. --again SAMPLE replaces its task."
            )
        if _wishes(stored, services) != _wishes(new.request, services):
            text = "Its resources or sites have changed, which a task gets only by `taskworker resubmit`."
            plan.warnings.append((name, text))
        return True

    def _changed(self, services: Services, old: Sample, stored: TaskRequest, new: Checked) -> list[str]:
        before, after = _definition(stored, services), _definition(new.request, services)
        changed = [part for part in before if before[part] != after[part]]
        if not _excludes_the_same(services, old, stored, new.request):
            changed.append("Data.excludeFiles")
        # After --send-files the files on disk are the sample's too.
        sent = [(old.tasks[0].name, stored.sandbox)]
        sent += [(task.name, services.store.request(task.name).sandbox) for task in old.tasks[1:]]
        sent += [(task.name, task.sent_sandbox) for task in old.tasks if task.sent_sandbox]
        if (ref := new.request.sandbox) and ref not in (one for _, one in sent):
            scratch = Path(new.files[0]).parent
            own = self._content(FolderStore(scratch.parent).of(scratch.name), ref)
            if all(own != self._content(services.artifacts.of(task), one) for task, one in sent if one):
                changed.append("script or input files")
        return changed

    def _content(self, artifacts: Artifacts, sandbox: str) -> object:
        if sandbox not in self._contents:
            self._contents[sandbox] = content_of(artifacts, sandbox)
        return self._contents[sandbox]


def _comparable(request: TaskRequest, services: Services) -> TaskRequest:
    """Return a request as it is stored after `run` and a worker have both had it."""
    request = without_grid_sites(load(dump(request), TaskRequest))
    with suppress(Refuse):
        return apply_to_request(request, services.settings, lambda _: None) if request.extra_jdl else request
    return request


def _definition(request: TaskRequest, services: Services) -> dict[str, object]:
    """Return all that decides what a task's outputs hold and where they go, but for the sandbox."""
    request = _comparable(request, services)
    output = request.output
    return {
        "input or splitting": replace(request.data, exclude_files=()),
        "program settings": (request.payload, request.ads, request.extra_jdl),
        "output settings": (replace(output, folder=None), request.user),
        "[Merge] settings": request.merge,
    }


def _excludes_the_same(services: Services, old: Sample, stored: TaskRequest, new: TaskRequest) -> bool:
    """One list of bad files serves all samples, and grows by those that `recover` has given up."""
    first, entries = old.tasks[0], new.data.exclude_files
    if entries == stored.data.exclude_files:
        return True
    if new.data.user_files:
        files, gone = [*new.data.user_files], _fitting(stored.data.exclude_files, new.data.user_files)
    elif ref := first.artifacts.get(DATASET):
        dataset = services.artifacts.of(first.name).load(ref, Dataset)
        gone = {file.lfn for file in dataset.excluded}
        files = [*gone, *(file.lfn for file in dataset.files)]
    else:
        return False
    return _fitting(entries, files) in (gone, gone.union(services.store.request(old.tasks[-1].name).excluded))


def _fitting(entries: Sequence[str], files: Sequence[str]) -> set[str]:
    return {
        file for fitting in files_fitting(entries, files, "Data.excludeFiles").values() for file in fitting
    }


def _wishes(request: TaskRequest, services: Services) -> object:
    request = _comparable(request, services)
    most = workers.workers_settings(services.redis, services.settings).limits.max_runtime_min
    return replace(request.resources, runtime_min=min(request.resources.runtime_min, most)), request.sites


def _reserve(services: Services, campaign: str, plan: _Plan, warn: Warn) -> None:
    """List the new samples in the campaign, and put their claims into their requests."""
    dropped = [name for name, sample in plan.others.items() if not sample.task]
    if dropped:
        warn(f"{some_of(dropped)} never got a task, and this file lacks them, so {campaign} forgets them.")
    if staying := plan.others.keys() - dropped:
        warn(f"{campaign} also has {some_of(staying)}, which this file lacks.")
    if not (plan.new or dropped):
        return
    if readers := _reading_campaigns(services, campaign):
        how = f"with --again {','.join(plan.replaced)}" if plan.replaced else "again"
        warn(f"{some_of(readers)} reads {campaign}, and lacks what is new. Submit its file {how}.")
    for sample in plan.replaced.values():
        for task in (*sample.merges, *sample.tasks):
            if not task.ended:  # it waits for a failed input, and must not start beside its successor
                services.commands.kill(task.name)
    given_up = dict.fromkeys(plan.new) | {name: sample.task for name, sample in plan.replaced.items()}
    entries = services.store.campaigns.reserve(campaign, given_up, dropped)
    for replaced in services.store.get_many(entry.replaces for entry in entries.values() if entry.replaces):
        tell_readers(services, replaced)
    if taken := plan.new.keys() - entries.keys():
        raise Refuse(f"Another command has submitted {some_of(taken)} meanwhile. Submit the file again.")
    for name, request in plan.new.items():
        assert request.label
        plan.new[name] = replace(request, label=replace(request.label, claim=entries[name].claim))


def _reading_campaigns(services: Services, campaign: str) -> set[str]:
    store = services.store
    tasks = [entry.task for entry in store.campaigns.entries(campaign).values() if entry.task]
    readers = store.get_many(reader for task in tasks for reader in readers_of(store, task))
    return {whole_name(reader.user, reader.label.campaign) for reader in readers if reader.label} - {campaign}


@contextmanager
def _alone(services: Services, campaign: str | None) -> Iterator[Callable[[], None]]:
    """Let another command that submits the campaign finish first. Yield a function that keeps the lock.

    The lock only spares that command its errors. The write that stores a task is what never doubles a sample.
    """
    if not campaign:
        yield lambda: None
        return
    lock = services.redis.lock(keys.submitting(campaign), LOCK_S)
    lock.acquire()
    try:
        yield lambda: workers.hold(lock, LOCK_S)
    finally:
        with suppress(LockError):
            lock.release()


@contextmanager
def _saying_how_far(file: CheckedFile, sample: str, new: int) -> Iterator[None]:
    try:
        yield
    except TaskWorkerError as error:
        if sample:
            so_far = f"{len(file.added)} of {new} new sample(s) were submitted"
            error.args = (f"{sample}: {error} {so_far}. Submitting the file again adds the others.",)
        raise
