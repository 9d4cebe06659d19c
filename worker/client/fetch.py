"""Writes a task's logs and outputs to a user's folder, and never overwrites those of another task.

A task and its recoveries, here called a family, share one folder. It holds each accepted output once, and no
stale one. An output is replaced or removed only if an attempt of the family has made it, and nobody has
changed it since.
"""

import dataclasses
import hashlib
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from worker.client.view import TaskView
from worker.contracts.storage import Artifacts
from worker.errors import Fail
from worker.model.base import Frozen, dump, load, replace
from worker.model.exit_codes import RESULT_LOST
from worker.model.history import JobHistory
from worker.model.job_report import OutputFile
from worker.model.jobs import Attempt
from worker.model.ledger import Accepted, Ledger
from worker.model.outputs import CLAIMS, of_recovery
from worker.reading import MB
from worker.results import output_folder
from worker.results.logs import damage_of
from worker.results.outputs import (
    chosen_attempts,
    family_of,
    fetched_name,
    lost_outputs_verdict,
    stored_files,
    stored_names,
    verdict_and_remedy,
)
from worker.services import Services
from worker.settings import Settings
from worker.store.bundle import BUNDLE, DESCRIPTION
from worker.store.chains import with_merge
from worker.store.results import (
    LOGS,
    MAIN_LOG,
    OUTPUTS,
    Chunks,
    DamagedResult,
    checksums,
    noticing_loss,
    result_files,
)

TASK_LOG = "task.log"


@dataclass(frozen=True)
class Fetched:
    """What a fetch has written, and what it could not."""

    folder: Path
    """The folder that was asked for, or a subfolder for the task if other files were in the way."""
    files: list[Path] = field(default_factory=list)
    damaged: dict[str, str] = field(default_factory=dict)
    """What is wrong with each result that is lost or damaged, by job id."""
    removed: list[Path] = field(default_factory=list)
    """Outputs that were fetched earlier, and were removed because their jobs have run again or failed."""
    changed: list[Path] = field(default_factory=list)
    """Outputs that no longer count either, but were left in the folder because the user has changed them."""
    jobs: int = 0
    """For outputs: how many jobs were chosen, or else how many the task and its recoveries have."""
    finished_jobs: int = 0
    """How many of those jobs have an accepted attempt."""
    storage_site: str | None = None
    """The site at which those jobs have stored outputs. Such outputs are not fetched."""
    verdict: str = ""
    """Whether the data is whole, and what to type. Empty if jobs were chosen, or a file is `changed`."""
    lacks_input: bool = False
    """For the outputs of all jobs: whether some of the selected input is in none of them."""

    @property
    def complete(self) -> bool:
        """Whether the folder holds all that was asked for, once."""
        return not (self.lacks_input or self.damaged or self.changed)


def own_folder(out: Path, task: str) -> Path:
    return out / task.replace(":", "_")


def save_logs(services: Services, view: TaskView, out: Path, ids: Sequence[str] = ()) -> Fetched:
    record, artifacts = view.record, services.artifacts.of(view.record.name)
    log = services.store.log(record.name).encode()
    fetched = Fetched(own_folder(out, record.name) if _has_other_logs(out, record.name, log) else out)
    fetched.files.append(write_file(fetched.folder / TASK_LOG, iter([log])))
    for round_ in record.rounds:
        for name, ref in {DESCRIPTION: round_.description, BUNDLE: round_.bundle, **round_.spool}.items():
            path = fetched.folder / f"round.{round_.number}" / name
            try:
                fetched.files.extend([write_file(path, _content(artifacts, ref))] if ref else [])
            except DamagedResult as error:
                fetched.damaged[f"round {round_.number}"] = f"its {name} cannot be read: {error}"
    for job_id in ids or view.jobs:
        for number, attempt in enumerate(view.jobs[job_id].attempts):
            stem = f"job_out.{job_id}.{number}"
            with noting_damage(fetched, job_id, attempt):
                for name, chunks in result_files(artifacts, attempt.result, LOGS):
                    path = fetched.folder / (f"{stem}.txt" if name == MAIN_LOG else f"{stem}/{name}")
                    fetched.files.append(write_file(path, chunks))
                # The files of a failed attempt are not outputs, but they may show why it failed.
                left = attempt.result if attempt.exit_code not in (0, RESULT_LOST) else None
                for name, chunks in result_files(artifacts, left, OUTPUTS):
                    fetched.files.append(write_file(fetched.folder / stem / OUTPUTS / name, chunks))
    return fetched


def save_running_log(fetched: Fetched, job: JobHistory, text: str) -> None:
    """Write the log under the name that it will have when the attempt has ended."""
    path = fetched.folder / f"job_out.{job.id}.{len(job.attempts)}.txt"
    fetched.files.append(write_file(path, iter([text.encode()])))


def _has_other_logs(out: Path, task: str, log: bytes) -> bool:
    if (description := out / "round.0" / DESCRIPTION).is_file():
        return f'"{task}"'.encode() not in description.read_bytes()
    return (out / TASK_LOG).is_file() and not log.startswith((out / TASK_LOG).read_bytes())


@contextmanager
def noting_damage(fetched: Fetched, job_id: str, attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except DamagedResult as error:
        fetched.damaged[job_id] = damage_of(attempt, error)


def _content(artifacts: Artifacts, ref: str) -> Chunks:
    with noticing_loss(or_unreadable=True), artifacts.open(ref) as content:
        yield from iter(lambda: content.read(MB), b"")


def write_file(path: Path, chunks: Chunks) -> Path:
    """Replace the file atomically, so that a damaged result or Ctrl-C leaves the old file as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".taskworker.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            file.writelines(chunks)
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


Checksum = tuple[int, int]
"""A file's size and CRC-32, or its Adler-32 if it comes from a folder that is a storageSite."""


class Member(NamedTuple):
    """An output in an attempt's result."""

    task: str
    result: str
    name: str


class _Notes(Frozen, frozen=True):
    """What we have written into a folder. The notes are kept in the home, under the hash of its path."""

    task: str = ""
    """The task of the last `taskworker run` that wrote here."""
    files: list[str] = []
    """That task's outputs and logs, which the next `run` moves aside."""
    outputs: dict[str, tuple[Member, Checksum]] = {}
    """Where each fetched output came from. Content alone cannot tell two tasks' equal files apart."""


def _notes_file(out: Path, home: Path) -> Path:
    return home / "runs" / hashlib.sha256(os.fsencode(out.resolve())).hexdigest()


def _read_notes(out: Path, home: Path) -> _Notes:
    file = _notes_file(out, home)
    return load(file.read_bytes(), _Notes) if file.exists() else _Notes()


def _write_notes(out: Path, home: Path, notes: _Notes) -> None:
    write_file(_notes_file(out, home), iter([dump(notes)]))


def note_run(out: Path, home: Path, task: str, files: Iterable[Path]) -> None:
    """Remember what `taskworker run` has written into `out`."""
    names = [str(file.relative_to(out)) for file in files if file.is_relative_to(out)]
    _write_notes(out, home, replace(_read_notes(out, home), task=task, files=names))


def move_earlier_run_aside(out: Path, home: Path, task: str = "") -> Path | None:
    """Move what the last `run` wrote into `out`, so that it is not merged with the next run's outputs.

    Return the folder that has those files now, or None if there were none or they are `task`'s own.
    """
    notes = _read_notes(out, home)
    is_a_tasks_own = (out / CLAIMS).exists()  # Files of the same names are then the new task's.
    left = [
        name for name in notes.files if (out / name).is_file() and not is_a_tasks_own and notes.task != task
    ]
    aside = own_folder(out / ".earlier", notes.task)
    for name in left:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).rename(aside / name)
    return aside if left else None


def save_outputs(
    services: Services, name: str, out: Path, ids: Sequence[str] = (), *, apart: bool = False
) -> Fetched:
    """With `apart`, write to a subfolder of `out` for the task, unless its files are in `out` already."""
    family, ledger = family_of(services, name)
    if (own := family.tasks[0].request.output.folder) and out.resolve() == Path(own.path).resolve():
        return _in_place(services.settings, family, ledger, out, ids)
    folder, chosen = _Folder(services, family, out), chosen_attempts(ledger, ids)
    if not apart:
        _refuse_second_copy(services, family, out)
    fetched = Fetched(
        folder.place(apart=apart),
        lacks_input=not (ids or ledger.complete),
        jobs=len(ids) or sum(len(task.specs) for task in ledger.tasks),
        finished_jobs=len(chosen),
        storage_site=ledger.tasks[0].request.output.destination
        if any(map(stored_names, chosen)) and not own
        else None,
    )
    to_write = {*chosen, *folder.clear(fetched)}
    for attempt in family.accepted:
        if attempt in to_write:
            folder.write(attempt, fetched, _job_label(attempt.job.id, attempt.task.record.name, name))
    for task in ledger.tasks[: 1 if ids else None]:
        for job_id in task.lost.keys() & (ids or task.lost):
            fetched.damaged[_job_label(job_id, task.record.name, name)] = task.lost[job_id]
    fetched.removed[:] = [path for path in fetched.removed if path not in fetched.files]
    fetched.changed.extend(folder.changed_and_stale())
    folder.save_notes(fetched.files)
    if fetched.damaged:
        return dataclasses.replace(fetched, verdict=lost_outputs_verdict(name))
    return (
        fetched
        if ids or fetched.changed
        else dataclasses.replace(fetched, verdict=verdict_and_remedy(ledger))
    )


def _refuse_second_copy(services: Services, family: Ledger, out: Path) -> None:
    """A task, its merge, and a task that --again has replaced all hold the same events."""
    first, own = family.tasks[0].record, {task.record.name for task in family.tasks}
    related = {record.name for record in with_merge(services.store, first)}
    label = first.label
    sample = label and rf".*_crab_{re.escape(f'{label.campaign}_{label.sample}')}(_merge)?(_recover[0-9]*)*"
    for key, (member, _) in _read_notes(out, services.settings.home_path).outputs.items():
        is_same_data = member.task in related or (sample and re.fullmatch(sample, member.task))
        if is_same_data and member.task not in own and (out / key).is_file():
            raise Fail(
                f"{out} holds files of {member.task}, such as {key}. With those of {first.name} it would "
                "hold the same events twice. Move them away, or fetch to another folder."
            )


def _in_place(settings: Settings, family: Ledger, ledger: Ledger, out: Path, ids: Sequence[str]) -> Fetched:
    """List the outputs that the jobs have put into `out` themselves. Only their sizes are checked."""
    name, chosen = ledger.tasks[0].record.name, chosen_attempts(ledger, ids)
    jobs = len(ids) or sum(len(task.specs) for task in ledger.tasks)
    is_whole = (ids or ledger.complete) and not output_folder.lost_folder(family)
    fetched = Fetched(out, jobs=jobs, finished_jobs=len(chosen), lacks_input=not is_whole)
    for one in chosen:
        for file in stored_files(one):
            with noting_damage(fetched, _job_label(one.job.id, one.task.record.name, name), one.attempt):
                path = output_folder.path_of(settings, one.task.request, file)
                if not path.is_file() or path.stat().st_size != file.size:
                    raise DamagedResult(f"{file.lfn} is gone, or has another size")
                fetched.files.append(out / path.relative_to(out.resolve()))
    verdict = lost_outputs_verdict(name) if fetched.damaged else "" if ids else verdict_and_remedy(ledger)
    return dataclasses.replace(
        fetched, verdict=" ".join([verdict, *output_folder.problems_of(family)]).strip()
    )


def _source(accepted: Accepted) -> str:
    """Return the artifact that stands for an attempt. Outputs in a folder count even without a result."""
    attempt = accepted.attempt
    return (attempt.report if accepted.task.request.output.folder else attempt.result) or ""


def _job_label(job_id: str, task: str, asked_for: str) -> str:
    return job_id if task == asked_for else f"job {job_id} of {task}"


class _Folder:
    def __init__(self, services: Services, family: Ledger, out: Path) -> None:
        self._family, self._out, self._settings = family, out, services.settings
        self._artifacts = {task.record.name: services.artifacts.of(task.record.name) for task in family.tasks}
        self._own_folders = [own_folder(out, name) for name in self._artifacts]
        self._home = services.settings.home_path
        self._notes = _read_notes(out, self._home).outputs
        self._accepted = {(a.task.record.name, _source(a)): a for a in family.accepted}
        self._made = dict(self._made_by_any_attempt()) if out.is_dir() else {}
        self._present = self._files_of_the_family()

    def place(self, *, apart: bool) -> Path:
        """Return the one folder for the family's outputs."""
        names = [name for member in self._made if (name := self._accepted_name(member))]
        if any(self._is_in_the_way(name) for name in names):
            return self._own_folders[0]
        is_here = any(not {*path.parents} & {*self._own_folders} for path in self._present)
        return self._own_folders[0] if not is_here and (apart or self._own_folders[0].is_dir()) else self._out

    def clear(self, fetched: Fetched) -> set[Accepted]:
        """Remove stale and misplaced outputs. Return the attempts whose outputs must be written again."""
        misplaced = set()
        for path, members in self._present.items():
            places = {fetched.folder / name: m for m in members if (name := self._accepted_name(m))}
            if path in places:
                continue
            place, member = next(iter(places.items()), (None, None))
            if place and member not in self._made:  # the store has lost it, so this may be the only copy
                continue
            path.unlink()
            self._notes.pop(self._key(path), None)
            if member:
                misplaced.add(self._accepted[member.task, member.result])
            else:
                fetched.removed.append(path)
            with suppress(OSError):
                for parent in path.relative_to(self._out).parents[:-1]:
                    (self._out / parent).rmdir()
        return misplaced

    def write(self, accepted: Accepted, fetched: Fetched, label: str) -> None:
        task, attempt = accepted.task.record.name, accepted.attempt
        if accepted.task.request.output.folder:
            self._copy(accepted, fetched, label)
        if accepted.report.all_at_storage or attempt.result is None:
            return
        with noting_damage(fetched, label, attempt):
            sums = checksums(self._artifacts[task], attempt.result, OUTPUTS)
            for name, chunks in result_files(self._artifacts[task], attempt.result, OUTPUTS):
                with noting_damage(fetched, label, attempt):
                    path = write_file(fetched.folder / fetched_name(self._family, accepted, name), chunks)
                    fetched.files.append(path)
                    self._notes[self._key(path)] = Member(task, attempt.result, name), sums[name]

    def _copy(self, accepted: Accepted, fetched: Fetched, label: str) -> None:
        for file in stored_files(accepted):
            with noting_damage(fetched, label, accepted.attempt):
                member, checksum = _in_folder(accepted, file)
                content = output_folder.content(self._settings, accepted.task.request, file)
                fetched.files.append(path := write_file(fetched.folder / member.name, content))
                self._notes[self._key(path)] = member, checksum

    def changed_and_stale(self) -> Iterator[Path]:
        """Yield the files that `clear` would have removed, had their user not changed them."""
        for key, (member, _) in self._notes.items():
            is_stale = member.task in self._artifacts and not self._accepted_name(member)
            if is_stale and (self._out / key).is_file():
                yield self._out / key

    def save_notes(self, written: list[Path]) -> None:
        """If the last `run` here was of these tasks, the next one moves the `written` files aside too."""
        notes = replace(_read_notes(self._out, self._home), outputs=self._notes)
        if notes.task in self._artifacts:
            notes = replace(notes, files=sorted({*notes.files, *map(self._key, written)}))
        if notes.task or notes.outputs:
            _write_notes(self._out, self._home, notes)

    def _made_by_any_attempt(self) -> Iterator[tuple[Member, Checksum]]:
        for task in self._family.tasks:
            name = task.record.name
            for result in {a.result for job in task.jobs.values() for a in job.attempts if a.result}:
                for member, checksum in _checksums(self._artifacts[name], result).items():
                    yield Member(name, result, member), checksum
        for accepted in self._family.accepted:
            for file in stored_files(accepted) if accepted.task.request.output.folder else ():
                with suppress(DamagedResult):
                    yield _in_folder(accepted, file)

    def _files_of_the_family(self) -> dict[Path, list[Member]]:
        """Find them by the notes or else by checksum, since a folder that was copied here has no notes."""
        index = {name: number for number, name in enumerate(self._artifacts)}
        candidates: dict[Path, list[tuple[Member, Checksum]]] = defaultdict(list)
        for member, checksum in self._made.items():
            for folder in {self._out, self._own_folders[0], self._own_folders[index[member.task]]}:
                for name in (member.name, of_recovery(member.name, index[member.task])):
                    candidates[folder / name].append((member, checksum))
        noted = (self._out / key for key, (member, _) in self._notes.items() if member.task in index)
        present = {}
        for path in {*candidates, *noted}:
            found, note = _checksums_of(path), self._notes.get(self._key(path))
            known = [note] if note and note[1] in found else candidates.get(path, [])
            if members := [
                member for member, checksum in known if checksum in found and member.task in index
            ]:
                present[path] = members
        return present

    def _accepted_name(self, member: Member) -> str | None:
        accepted = self._accepted.get((member.task, member.result))
        return fetched_name(self._family, accepted, member.name) if accepted else None

    def _is_in_the_way(self, name: str) -> bool:
        if os.path.lexists(self._out / name):
            return self._out / name not in self._present
        return any((self._out / folder).is_file() for folder in Path(name).parents)

    def _key(self, path: Path) -> str:
        return str(path.relative_to(self._out))


def _checksums(artifacts: Artifacts, result: str) -> dict[str, Checksum]:
    with suppress(DamagedResult):
        return checksums(artifacts, result, OUTPUTS)
    return {}


def _in_folder(accepted: Accepted, file: OutputFile) -> tuple[Member, Checksum]:
    folder = accepted.task.request.output.folder
    assert folder
    if not re.fullmatch("[0-9a-f]{8}", file.adler32):
        raise DamagedResult("the job's report has a malformed checksum")
    member = Member(accepted.task.record.name, _source(accepted), output_folder.name_of(folder, file))
    return member, (file.size, int(file.adler32, 16))


def _checksums_of(path: Path) -> set[Checksum]:
    if not path.is_file() or path.is_symlink():
        return set()
    crc, adler32 = 0, 1
    with path.open("rb") as file:
        while chunk := file.read(MB):
            crc, adler32 = zlib.crc32(chunk, crc), zlib.adler32(chunk, adler32)
    return {(path.stat().st_size, checksum) for checksum in (crc, adler32)}
