"""For the tests of a plugin. Nothing here needs a server, or the plugin to be installed."""

import time
from collections.abc import Mapping
from io import BytesIO
from types import SimpleNamespace
from typing import IO, Any, TypeVar

from worker.contracts.actions import Action, Context, Done
from worker.contracts.base import Plugin
from worker.contracts.frontend import FrontEnd
from worker.contracts.hooks import Hook
from worker.contracts.services import H, Kind
from worker.contracts.storage import ArtifactStore
from worker.engine.admission import admitted
from worker.engine.commands import new_record
from worker.engine.runner import run_action
from worker.model.ads import Ad
from worker.model.base import replace
from worker.model.events import EventKind, TaskEvent
from worker.model.record import Change, Record
from worker.model.request import DataRequest, Payload, Submitter, TaskRequest, task_name
from worker.model.states import Status
from worker.planning import run_offline
from worker.reading import convert
from worker.services import Services
from worker.settings import Settings
from worker.sites.job_ad import job_ad
from worker.sites.profiles import place

__all__ = ["Trial"]

P = TypeVar("P", bound=Plugin)


class Trial:
    """A made-up task of the user `tester`, whose `jobs` each generate one event.

    `shapers` are the only hooks in use. `settings` are tables as in the settings file, and other keywords
    replace fields of the TaskRequest.
    """

    def __init__(
        self, *shapers: type[Hook], jobs: int = 3, settings: Mapping[str, Any] | None = None, **fields: Any
    ) -> None:
        self.services = _Services(convert(dict(settings or {}), Settings), shapers)
        request = TaskRequest(
            name=task_name("tester", "trial", time.time()),
            user=Submitter(name="tester"),
            payload=Payload(job_type="PrivateMC", script="job.sh"),
            data=DataRequest(splitting="EventBased", units_per_job=1, total_units=jobs),
        )
        self.request = admitted(replace(request, **fields), self.services.settings)

    def context(self, before: str | None = None) -> Context:
        """Return the Context once the DAG is built. With `before`, return it just before the named action."""
        return run_offline(self.request, self.services, _InMemory().of(self.request.name), before)

    def run(self, action: type[Action], before: str | None = None) -> Done:
        """Run an action with `context(before)`, and return its Done. Its errors are raised."""
        return run_action(action(), self.context(before))

    def job_ad(self, job_id: str = "1") -> Ad:
        """Return what a job asks of the pool, such as RequestMemory, DESIRED_SITES and its attributes."""
        context = self.context()
        profiles = place(context, *context.round_jobs()).profiles
        ad = job_ad(next(p for p in profiles if job_id in p.job_ids).commands, self.request)
        return {name: ad.eval(name) for name in ad}

    def plugin(self, kind: type[P]) -> P:
        """Make a plugin of any kind, with these settings."""
        return kind(self.services)

    def receive(self, front_end: type[FrontEnd], record: dict[str, Any]) -> list[TaskRequest]:
        """Push a record to a front end, and return the tasks that it submits, as they would be accepted."""
        submitted: list[TaskRequest] = []

        def submit(request: TaskRequest, also: Change = lambda record: record) -> Record:
            submitted.append(admitted(request, self.services.settings))
            return also(new_record(submitted[-1], self.services.settings))

        vars(self.services)["commands"] = SimpleNamespace(submit=submit)
        self.plugin(front_end).receive(record, None)
        return submitted

    def event(self, kind: EventKind, **fields: Any) -> TaskEvent:
        """Return an event of this task, for a listener's `hear`."""
        request, status = self.request, Status.COMPLETED if kind == EventKind.TASK_ENDED else Status.SUBMITTED
        about = {"task": request.name, "user": request.user.name, "origin": request.origin, "status": status}
        return convert(
            {"id": f"{request.name}/{kind}", "kind": kind, "time": time.time(), **about, **fields}, TaskEvent
        )


class _Services(Services):
    def __init__(self, settings: Settings, hooks: tuple[type[Hook], ...]) -> None:
        super().__init__(settings, offline=True)
        self._hooks: dict[str, Any] = {hook.__name__: hook(self) for hook in hooks}

    def hooks(self, kind: Kind[H]) -> Mapping[str, H]:
        return {name: h for name, h in self._hooks.items() if h.in_use() and issubclass(type(h), kind.base)}


class _InMemory(ArtifactStore):
    def __init__(self) -> None:
        self._files: dict[str, dict[str, bytes]] = {}

    def write(self, task: str, ref: str, content: IO[bytes]) -> None:
        self._files.setdefault(task, {})[ref] = content.read()

    def open(self, task: str, ref: str) -> IO[bytes]:
        if ref not in self._files.get(task, {}):
            raise FileNotFoundError(ref)
        return BytesIO(self._files[task][ref])

    def tasks(self) -> list[str]:
        return list(self._files)

    def last_write(self, task: str) -> float:
        return time.time()

    def delete(self, task: str) -> None:
        self._files.pop(task, None)
