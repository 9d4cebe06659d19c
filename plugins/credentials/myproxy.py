"""Fetches the credential that the CRAB client left at MyProxy, and adds VOMS attributes to it."""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from plugins.credentials.proxy import call, complaint, lasts, read_proxy, shortfall
from plugins.credentials.voms import add_identified_proxy, voms_error
from plugins.settings import CredentialSettings
from worker.api import Credential, Credentials, Fail, Refuse, Retry, SettingsError, Submitter, quoted

if TYPE_CHECKING:
    from worker.api import Services

REMEDY = "Run `crab createmyproxy` to delegate a new credential."
CLOCK_MARGIN_S = 600
"""Ask VOMS for this much less than the proxy has left: a proxy must expire before the one that signs it."""

_USERS_FAULT_AT_MYPROXY = re.compile(
    "ERROR from myproxy-server.*(No credentials exist|authentication failed|expired|locked)", re.IGNORECASE
)


class MyProxy(Credentials):
    def __init__(self, services: "Services") -> None:
        super().__init__(services)
        self._options = self.settings.of(CredentialSettings)
        self._folder = (
            Path(self._options.folder or self.settings.home_path / "proxies").expanduser().absolute()
        )
        if not self.settings.tls.certificate:
            raise SettingsError("Settings: the credentials plugin myproxy needs tls.certificate.")
        if self.settings.tls.ca and not Path(self.settings.tls.ca).is_dir():
            raise SettingsError(
                "Settings: for the credentials plugin myproxy, tls.ca must be a hashed folder."
            )
        for tool in ("myproxy-logon", *(("voms-proxy-init", "voms-proxy-info") if self._options.vo else ())):
            if not shutil.which(tool):
                raise SettingsError(f"{tool} is missing: install the packages myproxy and voms-clients.")

    def obtain(self, user: Submitter) -> Credential:
        return self._valid_for(user, self._options.min_hours, use_cache_in_outage=True)

    def renew(self, user: Submitter) -> Credential:
        return self._valid_for(user, 0, use_cache_in_outage=False)

    def _valid_for(self, user: Submitter, hours: float, *, use_cache_in_outage: bool) -> Credential:
        """Return a proxy that is valid for more than `hours`, from the cache or from MyProxy."""
        dn = user.dn or self._options.subjects.get(user.name)
        if not dn:
            raise Refuse(
                f"No DN is known for {user.name}. Submit with crab, or ask {self.settings.contact} "
                "to add yours to credentials.subjects.",
                "no_proxy",
            )
        attributes = _voms_request(user, self._options.vo)
        path = self._folder / hashlib.sha256(f"{dn}\n{attributes}".encode()).hexdigest()
        kept, age_s = self._cached(path, user.name, dn)
        # Fetch again if the cached proxy expires soon, since the user may have just delegated a new one.
        ample = max(self._options.min_hours, self._options.renew_below_hours)
        if kept and age_s < self._options.cache_s and lasts(kept, ample):
            return kept
        try:
            fresh = self._fetch(path, user.name, dn, attributes)
        except (Refuse, Retry) as error:
            outage = isinstance(error, Retry)
            if kept and not lasts(kept, hours):
                remedy = f" Try again later; if this lasts, tell {self.settings.contact}." if outage else ""
                error.args = (f"{error} The proxy fetched earlier {shortfall(kept, hours)}.{remedy}",)
            elif kept and outage and use_cache_in_outage:
                path.touch()  # The next tasks then use the cache, and do not wait for the same timeout.
                return kept
            raise
        if not lasts(fresh, hours):
            raise Refuse(f"The proxy of {user.name} {shortfall(fresh, hours)}. {REMEDY}", "short_proxy")
        return fresh

    def _cached(self, path: Path, login: str, dn: str) -> tuple[Credential | None, float]:
        try:
            return read_proxy(path, self.settings, login, dn), time.time() - path.stat().st_mtime
        except (OSError, Refuse):
            return None, 0

    def _fetch(self, path: Path, login: str, dn: str, attributes: str | None) -> Credential:
        """Fetch a proxy to `path`. It is renamed into place, so other processes never see half a file."""
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.chmod(0o700)
            self._forget_expired()
            with tempfile.TemporaryDirectory(dir=self._folder, prefix="fetching.") as scratch:
                partial = Path(scratch, "proxy")
                self._log_on(partial, login, dn)
                credential = read_proxy(partial, self.settings, login, dn)
                seconds = int((credential.expires or 0) - time.time()) - CLOCK_MARGIN_S
                if seconds < 60:
                    raise Refuse(
                        f"The credential of {login} at MyProxy is about to expire. {REMEDY}", "no_proxy"
                    )
                if attributes:
                    credential = self._with_attributes(partial, login, attributes, seconds)
                os.replace(partial, path)
        except OSError as error:
            raise Retry(
                f"This TaskWorker cannot keep a proxy in credentials.folder: {error.strerror}."
            ) from None
        return replace(credential, proxy=path)

    def _log_on(self, path: Path, login: str, dn: str) -> None:
        host, _, port = (self._options.myproxy_server or "").partition(":")
        name = hashlib.sha1(dn.encode(), usedforsecurity=False).hexdigest()
        certificate = self.settings.tls.certificate or ""
        result = call(
            [
                *("myproxy-logon", "-n", "-s", host, "-p", port or "7512"),
                *("-l", name, "-t", str(self._options.hours), "-o", str(path)),
            ],
            self.settings,
            X509_USER_CERT=certificate,
            X509_USER_KEY=self.settings.tls.key or certificate,
        )
        if result.returncode == 0:
            return
        said = complaint(result)
        if _USERS_FAULT_AT_MYPROXY.search(said):
            raise Refuse(
                f"{host} gives this TaskWorker no credential of {login} ({said}). {REMEDY}", "no_proxy"
            )
        raise Retry(f"The proxy of {login} cannot be fetched from {host}: {said}.")

    def _with_attributes(self, path: Path, login: str, attributes: str, seconds: int) -> Credential:
        before = path.read_bytes()
        self._ask_voms(path, login, attributes, seconds)
        if path.read_bytes() == before:
            add_identified_proxy(path)
            self._ask_voms(path, login, attributes, seconds)
        credential = read_proxy(path, self.settings, login, None)
        if not credential.groups:
            raise Fail(f"voms-proxy-init reported success, but added no attributes to the proxy of {login}.")
        return credential

    def _ask_voms(self, path: Path, login: str, attributes: str, seconds: int) -> None:
        result = call(
            [
                *("voms-proxy-init", "-noregen", "-rfc", "-bits", "2048", "-voms", attributes),
                *("-valid", f"{seconds // 3600}:{seconds // 60 % 60:02d}", "-out", str(path)),
                *(("-vomses", self._options.vomses) if self._options.vomses else ()),
            ],
            self.settings,
            X509_USER_PROXY=str(path),
        )
        if result.returncode != 0:
            raise voms_error(result, path, login, attributes, self.settings)

    def _forget_expired(self) -> None:
        """Delete expired proxies. The folder may hold other files, so only names that we make are deleted."""
        oldest = time.time() - self._options.hours * 3600
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_mtime > oldest:
                    continue
                if re.fullmatch("[0-9a-f]{64}", path.name):
                    path.unlink()
                elif path.name.startswith("fetching."):
                    shutil.rmtree(path)


def _voms_request(user: Submitter, usual_vo: str) -> str | None:
    """Return <vo>:/<vo>[/<group>][/Role=<role>]."""
    vo = user.vo or usual_vo
    if not vo:
        return None
    groups = user.group.strip("/").split("/") if user.group else []
    roles = [user.role] if user.role and user.role != "NULL" else []
    for part in (vo, *groups, *roles):
        if not re.fullmatch(r"\w[\w.-]*", part, re.ASCII):
            raise Refuse(f"{quoted(part)} cannot be the name of a VO, a voGroup or a voRole.")
    return "/".join([f"{vo}:", vo, *groups, *(f"Role={role}" for role in roles)])
