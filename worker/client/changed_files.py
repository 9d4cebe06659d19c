"""Notices that the files of a task's sandbox have changed on disk, and packs them anew if the user asks."""

import getpass
import hashlib
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from worker.client.submit import settings_for_checks
from worker.contracts.storage import Artifacts
from worker.errors import Refuse
from worker.model.dataset import some_of
from worker.model.record import Record
from worker.model.request import LOCAL, SandboxSources
from worker.services import Services
from worker.store.sandbox import add_files, pack_sandbox, sandbox_of


def repacked_sandbox(
    services: Services, record: Record, into: Artifacts, warn: Callable[[str], None], *, send: bool
) -> str | None:
    """With `send`, store a sandbox with the files as they are now and return it, or None if none changed.

    Without `send`, only warn of changed files. Files are read only if the caller owns the task.
    """
    request, stored = services.store.request(record.name), services.artifacts.of(record.name)
    sources, sandbox = request.sandbox_sources, sandbox_of(request, record)
    if not (sources and sandbox and record.origin == LOCAL and record.user == getpass.getuser()):
        if send:
            raise Refuse(
                "Files can be sent only by the owner of a task, and only if `taskworker` 0.2 or later "
                "submitted it, because no other task records where its files are. Submit a new task."
            )
        return None
    for path, digest in sources.evaluated.items():
        if Path(path).is_file() and hashlib.sha256(Path(path).read_bytes()).hexdigest() != digest:
            warn(f"{path} has changed, and is not sent: another CMSSW configuration needs a new task.")
    files = {name: Path(path) for name, path in sources.files.items() if send or Path(path).exists()}
    with stored.open(sandbox) as packed, tarfile.open(fileobj=packed) as old:
        changed = _changed(old, files, sources, must_be_readable=send)
        if changed and send:
            limits = settings_for_checks(services.settings, may_start_a_worker=False).limits
            with _generated_files(old, files) as generated:
                return pack_sandbox(
                    files | generated,
                    into,
                    limits.max_sandbox_mb,
                    tight=bool(generated),
                    keep_symlinks_in=sources.with_symlinks,
                    limits=limits,
                )
    if changed:
        warn(
            f"{some_of(changed, 5)} changed after the task was submitted. The jobs run with the old "
            "version; --send-files sends the new one."
        )
    elif send:
        warn("None of the task's files has changed, so none was sent.")
    return None


def _changed(
    old: tarfile.TarFile, files: dict[str, Path], sources: SandboxSources, *, must_be_readable: bool
) -> list[str]:
    before, changed = _digests(old, files), []
    for name, path in files.items():
        with tempfile.TemporaryFile() as packed:
            try:
                with tarfile.open(fileobj=packed, mode="w") as new:
                    add_files(new, {name: path}, sources.with_symlinks)
            except Refuse:
                if must_be_readable:
                    raise
                continue
            packed.seek(0)
            with tarfile.open(fileobj=packed) as new:
                if _digests(new, files).get(name) != before.get(name):
                    changed.append(str(path))
    return changed


def content_of(artifacts: Artifacts, sandbox: str) -> set[tuple[str, int, str]]:
    """Return what a sandbox holds. A CMSSW configuration counts by its dump, not by its pickle."""
    with artifacts.open(sandbox) as packed, tarfile.open(fileobj=packed) as tar:
        return {entry for entry in _digests(tar, {".": Path()}).get(".", ()) if entry[0] != "PSet.pkl"}


def _digests(tar: tarfile.TarFile, files: dict[str, Path]) -> dict[str, set[tuple[str, int, str]]]:
    """Return what each of the user's files or folders holds. Times and Python's caches do not count."""
    found: dict[str, set[tuple[str, int, str]]] = {}
    for member in tar:
        if (owner := _sent_as(member, files)) and "__pycache__" not in member.name and not member.isdir():
            content: Any = None if member.issym() else tar.extractfile(member)
            digest = hashlib.file_digest(content, "sha256").hexdigest() if content else member.linkname
            found.setdefault(owner, set()).add((member.name, member.mode & 0o100, digest))
    return found


def _sent_as(member: tarfile.TarInfo, files: dict[str, Path]) -> str | None:
    path = PurePosixPath(member.name)
    return next((str(name) for name in (path, *path.parents) if str(name) in files), None)


@contextmanager
def _generated_files(old: tarfile.TarFile, files: dict[str, Path]) -> Iterator[dict[str, Path]]:
    """Unpack the files that were generated at submission, such as the pickled CMSSW configuration."""
    with tempfile.TemporaryDirectory(prefix="taskworker-") as folder:
        generated = {}
        for number, member in enumerate(old):
            if member.isfile() and not _sent_as(member, files) and (content := old.extractfile(member)):
                generated[member.name] = path = Path(folder, str(number))
                with path.open("wb") as copy:
                    shutil.copyfileobj(content, copy)
                path.chmod(member.mode & 0o777)
        yield generated
