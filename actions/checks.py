"""CredentialCheck and StageoutCheck: find out early whether the user's jobs will have the access they need.

The first obtains the user's credential and groups. The second writes a file to the destination from the
worker, renames it as a job would, and removes it.
"""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from actions.runtime.job import paths, webdav
from actions.runtime.job.failure import (
    STAGE_OUT,
    STAGE_OUT_FORBIDDEN,
    STAGE_OUT_TIMEOUT,
    TOO_MUCH_OUTPUT,
    Failure,
    TransientError,
    permanent_error_code,
)
from actions.runtime.job.webdav import GRID_AUTHORITIES, Login, censored
from worker.api import CREDENTIALS, Action, Context, Done, Refuse, Retry, Settings, TaskRequest, replace
from worker.model.outputs import base_folder, stores_files, through_rucio
from worker.settings.stageout import WEBDAV_SCHEMES, StageOutSettings
from worker.sites.storage import check_site, folder_url

_WEBDAV_ENTRY = re.compile(r"<(?:\w+:)?response[\s>]")
_MAX_QUOTED = 300


class CredentialCheck(Action):
    makes = ()

    def applies(self, request: TaskRequest, settings: Settings) -> bool:
        return CREDENTIALS.load(settings.credentials.plugin).needed

    def run(self, context: Context) -> Done:
        user, settings = context.request.user, context.settings
        credential = context.services.plugin(CREDENTIALS, settings.credentials.plugin).obtain(user)
        own = credential.groups or settings.access.groups.get(user.name, ())
        siteconf = settings.credentials.siteconf
        groups = tuple(sorted({*own, *(_local_sites(Path(siteconf), user.name) if siteconf else ())}))
        if not groups:
            raise Refuse(
                f"{user.name} is in no group: the proxy has no VOMS attributes, and no site lists the user "
                f"as local. Use a proxy made with `voms-proxy-init -voms`, or write to {settings.contact}.",
                "no_group",
            )
        return Done(
            f"{user.name} has a credential, and is in {', '.join(groups)}",
            change=lambda record: replace(record, groups=groups),
        )


def _local_sites(siteconf: Path, login: str) -> list[str]:
    """Return the sites that list this login, one to a line, among their local users."""
    try:
        lists = {
            site.name: site / "GlideinConfig" / "local-users.txt"
            for site in siteconf.iterdir()
            if site.name != "local"  # a symlink to the site that the host is at
        }
        return [site for site, path in lists.items() if path.is_file() and login.lower() in _logins(path)]
    except OSError as error:
        raise Retry(f"The lists of local users in credentials.siteconf cannot be read: {error}") from None


def _logins(path: Path) -> set[str]:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    return {line.partition("#")[0].strip().lower() for line in text.splitlines()}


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
        webdav.put(paths.Path(str(source)), f"{self._url}/{name}", self._client)

    def rename(self, name: str, new_name: str) -> None:
        webdav.move(f"{self._url}/{name}", f"{self._url}/{new_name}", self._client)

    def remove(self, name: str) -> None:
        with suppress(TransientError):
            return self._remove(name)
        self._remove(name)

    def _remove(self, name: str) -> None:
        webdav.delete(f"{self._url}/{name}", self._client)
        with suppress(Failure):
            for url in self._new_folders:
                # Delete only an empty folder: most servers delete recursively, and a job may have stored a
                # file.
                listing = webdav.properties(url, self._client, 1)
                if listing.status == 207 and len(_WEBDAV_ENTRY.findall(listing.explanation)) == 1:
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
            message = f"{program} ended with status {ended.returncode}: {said[-_MAX_QUOTED:]}"
            raise Failure(permanent_error_code(said) or STAGE_OUT, message)


class StageoutCheck(Action):
    makes = ()

    def applies(self, request: TaskRequest, settings: Settings) -> bool:
        return (
            settings.stageout.check
            and settings.stageout.has_storage
            and stores_files(request)
            and not request.output.folder  # the worker never opens a path that a task names
            and request.activity not in settings.sites.run_everywhere_activities
            and not through_rucio(request)  # there it is Rucio that writes
        )

    def run(self, context: Context) -> Done:
        request, settings = context.request, context.settings
        site, folder = str(request.output.destination), base_folder(request)
        check_site(site, settings.stageout)
        url = folder_url(site, folder, settings.stageout)
        proxy = context.services.plugin(CREDENTIALS, settings.credentials.plugin).obtain(request.user).proxy
        writer = writer_for(url, folder, proxy, settings)
        if isinstance(writer, str):
            return Done(f"Writing to {site} was not tested: {writer}.")
        return _test_writing(context, writer, f"{folder} at {site}")


def _test_writing(context: Context, writer: Writer, place: str) -> Done:
    # Use the same name at every try, so that a file left by a crash is removed.
    name = f"crab3check_{hashlib.sha256(context.request.name.encode()).hexdigest()[:16]}.tmp"
    with tempfile.NamedTemporaryFile(prefix="taskworker-") as file:
        file.write(b"CRAB wrote this to see whether it can. It may be deleted.\n")
        file.flush()
        try:
            writer.write(Path(file.name), f".{name}")
            with suppress(Failure):
                writer.remove(name)
            writer.rename(f".{name}", name)
        except Failure as failure:
            _remove_test_file(writer, f".{name}")
            return _explain_write_failure(context, failure, place)
    warnings = []
    if problem := _remove_test_file(writer, name):
        warnings.append(f"The test file {name} may be left in {place}; please delete it. {problem}")
    return Done(f"{context.request.user.name} can write to {place}.", warnings)


def _remove_test_file(writer: Writer, name: str) -> Failure | None:
    try:
        writer.remove(name)
    except Failure as failure:
        return failure
    return None


def _explain_write_failure(context: Context, failure: Failure, place: str) -> Done:
    user = context.request.user.name
    if failure.code == STAGE_OUT_FORBIDDEN:
        raise Refuse(
            f"{user} may not write to {place}. Choose a storageSite and an outLFNDirBase where you have "
            "space, or ask that site for access. A group's folder may need User.voGroup or User.voRole. "
            f"The site's answer: {failure}",
            "cannot_write",
        )
    if failure.code == TOO_MUCH_OUTPUT:
        raise Refuse(
            f"There is no room in {place}. Delete files there, ask that site for more quota, or choose "
            f"another storageSite. The site's answer: {failure}",
            "no_quota",
        )
    warning = (
        f"It could not be tested whether {user} can write to {place}, so the task goes on. If its jobs fail "
        f"in stage-out, try `crab checkwrite`. {failure}"
    )
    return Done(f"Writing to {place} could not be tested.", [warning])
