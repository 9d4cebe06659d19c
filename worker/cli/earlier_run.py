"""Keeps the files of one `run` apart from those of the next, which would otherwise be merged with them."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from worker.model.base import Frozen, dump, load


class _Written(Frozen, frozen=True):
    task: str
    files: list[str]


def _note_on(out: Path, home: Path) -> Path:
    return home / "runs" / hashlib.sha256(os.fsencode(out.resolve())).hexdigest()


def remember(out: Path, home: Path, task: str, files: Iterable[Path]) -> None:
    note = _note_on(out, home)
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_bytes(dump(_Written(task, [str(file.relative_to(out)) for file in files])))


def add(out: Path, home: Path, task: str, files: Iterable[Path]) -> None:
    """What is fetched later of the same task makes way for the next `run` too."""
    note = _note_on(out, home)
    if note.exists() and (earlier := load(note.read_bytes(), _Written)).task == task:
        remember(out, home, task, {*(out / name for name in earlier.files), *files})


def move_aside(out: Path, home: Path) -> Path | None:
    """Move what the last `run` wrote into `out`, and nothing else. Return where to, if there was any."""
    note = _note_on(out, home)
    if not note.exists():
        return None
    earlier = load(note.read_bytes(), _Written)
    left = [name for name in earlier.files if (out / name).is_file()]
    aside = out / ".earlier" / earlier.task.replace(":", "_")
    for name in left:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).rename(aside / name)
    return aside if left else None
