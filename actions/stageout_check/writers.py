"""Writes a file to a storage site from the worker and renames it, as a job would, and removes it again."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from actions.runtime.job import webdav
from actions.runtime.job.failure import STAGE_OUT, STAGE_OUT_TIMEOUT, Failure
from actions.runtime.job.login import GRID_AUTHORITIES, Login, censored
from actions.runtime.job.transfer_errors import Passing, lasting_code
from worker.api import Settings
from worker.settings.stageout import WEBDAV_SCHEMES, StageOutSettings

_ENTRY = re.compile(r"<(?:\w+:)?response[\s>]")
_QUOTED = 300


class Writer(Protocol):
    """Works in one folder, and raises the wrapper's Failure."""

    def write(self, source: Path, name: str) -> None: ...
    def rename(self, name: str, new_name: str) -> None: ...
    def remove(self, name: str) -> None: ...


def writer_for(url: str, folder: str, proxy: Path | None, settings: Settings) -> Writer | str:
    """Return a writer that authenticates only with the user's proxy, or the reason why there is none."""
    stageout = settings.stageout
    authorities = settings.tls.ca or os.environ.get("X509_CERT_DIR") or GRID_AUTHORITIES
    # Without the user's proxy, a command might use the worker's own, or be refused where jobs are not.
    if proxy is None and not url.startswith(("dav://", "http://")):
        return "this TaskWorker has no proxy of the user's"
    login = Login(proxy=str(proxy or ""), authorities=authorities)
    if url.startswith(WEBDAV_SCHEMES):
        return _WebDav(url, folder, webdav.Client(login, stageout.check_stall_s))
    commands = (stageout.command, stageout.rename_command, stageout.remove_command)
    if not all(words and shutil.which(words[0]) for words in commands):
        return "the worker lacks the programs of stageout.command, rename_command and remove_command"
    return _Commands(url, login, stageout)


class _WebDav:
    def __init__(self, url: str, folder: str, client: webdav.Client) -> None:
        self._url, self._folder, self._client = url, folder, client
        self._new_folders: list[str] = []

    def write(self, source: Path, name: str) -> None:
        url = self._url
        for part in reversed(self._folder.split("/")[3:]):  # never /store/user itself
            if not url.endswith(f"/{part}") or webdav.properties(url, self._client, 0).status != 404:
                break
            self._new_folders.append(url)
            url = url.removesuffix(f"/{part}")
        webdav.put(source, f"{self._url}/{name}", self._client)

    def rename(self, name: str, new_name: str) -> None:
        webdav.move(f"{self._url}/{name}", f"{self._url}/{new_name}", self._client)

    def remove(self, name: str) -> None:
        with suppress(Passing):
            return self._remove(name)
        self._remove(name)

    def _remove(self, name: str) -> None:
        webdav.delete(f"{self._url}/{name}", self._client)
        with suppress(Failure):
            for url in self._new_folders:
                # Delete only an empty folder: most servers delete recursively, and a job may have stored a
                # file.
                listing = webdav.properties(url, self._client, 1)
                if listing.status == 207 and len(_ENTRY.findall(listing.explanation)) == 1:
                    webdav.delete(url, self._client)


class _Commands:
    def __init__(self, url: str, login: Login, settings: StageOutSettings) -> None:
        self._url, self._settings = url, settings
        self._environment = {"PATH": os.environ.get("PATH", os.defpath), "X509_USER_PROXY": login.proxy}
        if os.path.isdir(login.authorities):
            self._environment["X509_CERT_DIR"] = login.authorities

    def write(self, source: Path, name: str) -> None:
        self._run([word.replace("{source}", str(source)) for word in self._settings.command], name)

    def rename(self, name: str, new_name: str) -> None:
        source = f"{self._url}/{name}"
        self._run([word.replace("{source}", source) for word in self._settings.rename_command], new_name)

    def remove(self, name: str) -> None:
        self._run(self._settings.remove_command, name)

    def _run(self, words: Sequence[str], name: str) -> None:
        command = [word.replace("{destination}", f"{self._url}/{name}") for word in words]
        program, seconds = Path(command[0]).name, self._settings.check_stall_s
        try:
            ended = subprocess.run(
                command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            raise Failure(STAGE_OUT_TIMEOUT, f"{program} did not end within {seconds:g} s.") from None
        except OSError as error:
            raise Failure(STAGE_OUT, f"{program} cannot be run: {error.strerror}.") from None
        if ended.returncode:
            said = " ".join(censored(ended.stdout.decode(errors="replace"), "").split())
            message = f"{program} ended with status {ended.returncode}: {said[-_QUOTED:]}"
            raise Failure(lasting_code(said) or STAGE_OUT, message)
