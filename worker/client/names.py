"""Finds tasks and jobs by what people type for them."""

import getpass
import pickletools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from worker.client.view import TaskView
from worker.contracts.storage import UnknownTask
from worker.errors import Refuse, quoted
from worker.model.dataset import some_of
from worker.model.job_ids import typed_ids
from worker.model.record import Record
from worker.model.request import TASK_NAME
from worker.model.states import Status
from worker.store.campaigns import Records, Sample, whole_name
from worker.store.tasks import TaskStore

REQUEST_CACHE = ".requestcache"
"""The file in which CRAB's project folders keep their task's name."""
MAX_CANDIDATES = 10

JobIds = str | Iterable[str | int] | None
"""Text as --jobids takes it, or a list. None is all that apply."""


def request_name(task: str) -> str:
    return task.partition("_crab_")[2] or "task"


def is_campaign(whole: str) -> bool:
    return "/" in whole


def one_task(whole: str) -> str:
    if is_campaign(whole):
        raise Refuse(f"{whole} is a campaign, and this needs one task. A sample's task is CAMPAIGN_SAMPLE.")
    return whole


def samples_in(store: TaskStore, wholes: Iterable[str]) -> list[Sample]:
    """Return the samples of the campaigns among these. A task counts as one sample."""
    return [
        sample
        for name in wholes
        for sample in (
            store.campaigns.samples(name).values() if is_campaign(name) else [Records(store).sample(name)]
        )
    ]


def tasks_in(store: TaskStore, whole: str) -> list[str]:
    """Return all stored tasks of a campaign's samples, or just the one task."""
    samples = samples_in(store, [whole]) if is_campaign(whole) else None
    return [whole] if samples is None else [task.name for s in samples for task in (*s.tasks, *s.merges)]


def samples_of(store: TaskStore, typed: str) -> dict[str, str]:
    """Return the task of each sample, if Data.inputTask names one of the caller's campaigns."""
    if not (name := find_campaign(store, typed, getpass.getuser())):
        return {}
    entries = store.campaigns.entries(name)
    if lacking := [sample for sample, entry in entries.items() if not entry.task]:
        raise Refuse(
            f"Data.inputTask is {name}, which lacks {some_of(lacking)}. Submit its file again first."
        )
    return {sample: entry.task for sample, entry in entries.items() if entry.task}


def find_campaign(store: TaskStore, typed: str, user: str | None = None, *, own: bool = False) -> str | None:
    """Return the whole name of the campaign that is meant, if any. The caller's own comes first.

    With `own` and no `user`, another user's campaign is found only by its whole name.
    """
    owner, slash, name = typed.rpartition("/")
    if not TASK_NAME.fullmatch(name) or not typed.isprintable() or (not slash and store.exists(name)):
        return None
    if store.campaigns.exists(whole := whole_name(owner or user or getpass.getuser(), name)):
        if slash and user not in (None, owner):
            raise Refuse(f"{whole} is a campaign of {owner}, not of {user}.")
        if slash:
            return whole if owner else None
        tasks = store.names(user=user or getpass.getuser())
        return _only(
            typed, [whole, *(task for task in tasks if request_name(task) == name)], "campaigns and tasks"
        )
    if slash or user or own:
        return None
    tasks = [task for task in store.names() if f"_crab_{name}" in task]
    if any(request_name(task) == name for task in tasks):
        return None
    found = {whole_name(r.user, name) for r in store.get_many(tasks) if r.label and r.label.campaign == name}
    return _only(typed, sorted(found), "campaigns") if found else None


def find(store: TaskStore, typed: str, user: str | None = None, *, own: bool = False) -> str:
    """Return the one task that a name, a part of one or a project folder stands for.

    With `own` and no `user`, another user's task is found only by its whole name.
    """
    name = _name_in(Path(typed)) if typed else None
    if name or (TASK_NAME.fullmatch(typed) and store.exists(typed)):
        name = name or typed
        # The record is read only when needed, so that an unreadable task can be found too.
        if user or not store.exists(name):
            owner = store.require(name).user
            if user not in (None, owner):
                raise Refuse(f"{name} is a task of {owner}, not of {user}.")
        return name
    if not own or user:
        return _by_part(store, typed, user)
    try:
        return _by_part(store, typed, getpass.getuser())
    except UnknownTask as error:
        if typed and any(Path(typed).name.lower() in name.lower() for name in store.names()):
            hint = "Another user's task needs its whole name, or --user."
            raise Refuse(f"None of your tasks is named {quoted(typed)}. {hint}", error.code) from None
        raise


def _by_part(store: TaskStore, typed: str, user: str | None) -> str:
    names, folder = store.names(user=user), Path(typed).name
    if folder.startswith("crab_") and (found := [name for name in names if name.endswith(f"_{folder}")]):
        # Many users have a crab_test. A project folder means the caller's task, if there is one.
        found = sorted({*found} & {*store.names(user=getpass.getuser())}, reverse=True) or found
    else:
        # An exact requestName wins, even if it is also the start of a longer one.
        found = [name for name in names if name.endswith(f"_crab_{typed}")]
    if found[1:]:  # A sample's name means the task that it has now.
        firsts = (r for r in store.get_many(found) if not (r.recovers or r.name.endswith("_merge")))
        replaced = {record.name for record in firsts if store.campaigns.successor(record)}
        found = [name for name in found if name not in replaced] or found
    found = found or [name for name in names if typed and typed in name]
    found = found or [name for name in names if typed and typed.lower() in name.lower()]
    if not found:
        raise UnknownTask(typed, store.deletions.latest(Path(typed).name, user))
    return _only(typed, found, "tasks")


def _only(typed: str, found: Sequence[str], what: str) -> str:
    if len(found) > 1:
        listed = "".join(f"\n  {name}" for name in found[:MAX_CANDIDATES])
        more = "\n  ..." * (len(found) > MAX_CANDIDATES)
        raise Refuse(
            f"{quoted(typed)} fits {len(found)} {what}. Give more of the name:{listed}{more}", "ambiguous"
        )
    return found[0]


def namesakes(store: TaskStore, record: Record) -> list[str]:
    """Return the other tasks of the same user that have the same requestName and have not ended."""
    own = store.names(user=record.user)
    alike = (name for name in own if name != record.name and request_name(name) == request_name(record.name))
    return [other.name for other in store.get_many(alike) if not other.ended]


def search(
    store: TaskStore, user: str | None, statuses: Sequence[str], limit: int, parts: Sequence[str]
) -> list[Record]:
    if unknown := {status.upper() for status in statuses} - {*Status}:
        raise Refuse(f"{some_of(unknown)} is not among the statuses: {', '.join(Status)}.")
    found: dict[str, None] = {}
    for status in statuses or [""]:
        names = store.names(user=user, status=status.upper(), limit=0 if parts else limit)
        fitting = [name for name in names if any(part.lower() in name.lower() for part in parts or [""])]
        found |= dict.fromkeys(fitting[: limit or None])
    return sorted(store.get_many(found), key=lambda record: record.created, reverse=True)[: limit or None]


def _name_in(folder: Path) -> str | None:
    """Read the task's name from CRAB's pickle without loading it, since loading a pickle can run code."""
    with suppress(OSError, ValueError), (folder / REQUEST_CACHE).open("rb") as file:
        texts = (value for _, value, _ in pickletools.genops(file) if isinstance(value, str))
        if "RequestName" in texts:
            return next(texts, None)
    return None


def job_ids(given: JobIds, view: TaskView) -> tuple[str, ...]:
    if given is None:
        return ()
    text = given if isinstance(given, str) else ",".join(map(str, given))
    return typed_ids(text, "--jobids", view.record, view.jobs)
