"""Writes the two files that go back to the schedd."""

import contextlib
import os
import re
import shutil
import threading
import zipfile
from pathlib import Path
from typing import IO, Any, Iterator, Mapping

from .log import Log
from .text import readable, to_json

LOG = "logs/job_out.txt"
SAVE_INTERVAL_S = 1
SAVED_BYTES_PER_S = 100_000
"""A long log is saved less often."""
MAX_REPORT_BYTES = 4 << 20
"""The POST script reads no more."""
_DISPENSABLE = (("outputs", ("lumi_events",)), ("inputs", ("lumis", "events")), ("outputs", ("lumis",)))


def printable(text: str) -> str:
    """Messages and names end up on terminals, so colours and other control codes go."""
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", readable(text))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a regular file all at once, whatever the user's program has put in its place."""
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            yield file
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        partial.replace(path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            partial.unlink()


def report_text(report: Mapping[str, Any]) -> bytes:
    """Only a job that succeeded lists its files. Rather than fail it for their size, details are left out."""
    kept = {
        key: value
        for key, value in report.items()
        if not report["exit_code"] or key not in ("inputs", "outputs")
    }
    text = to_json(kept)
    for files, details in _DISPENSABLE:
        if len(text) > MAX_REPORT_BYTES and files in kept:
            kept[files] = [{key: file[key] for key in file if key not in details} for file in kept[files]]
            text = to_json(kept)
    return text


def write_result(path: Path, log: bytes, files: Mapping[str, Path]) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as result:
        result.compresslevel = 1  # Python 3.6 has no such argument, and ignores this.
        result.writestr(LOG, log)
        for name, source in sorted(files.items()):
            large = source.stat().st_size > 1 << 30
            with source.open("rb") as content, result.open(printable(name), "w", force_zip64=large) as member:
                shutil.copyfileobj(content, member, 1 << 20)


@contextlib.contextmanager
def saving_log(log: Log, result: Path) -> Iterator[None]:
    """Keep the result up to date, for a job that is killed outright, as the kernel does for memory."""
    ended = threading.Event()

    def keep_saving() -> None:
        saved = size = 0
        while not ended.wait(SAVE_INTERVAL_S + size / SAVED_BYTES_PER_S):
            if log.written != saved:
                saved, content = log.written, log.so_far()
                size = len(content)
                with contextlib.suppress(OSError):
                    write_result(result, content, {})

    saver = threading.Thread(target=keep_saving, daemon=True)
    saver.start()
    try:
        yield
    finally:
        ended.set()
        saver.join()
