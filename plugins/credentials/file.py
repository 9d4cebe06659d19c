"""Reads proxy files that users, or a cron job of the site, keep up to date on every worker's host."""

import re
from pathlib import Path

from plugins.credentials.proxy import lasts, read_proxy, shortfall
from plugins.credentials.settings import CredentialSettings
from worker.api import Credential, Credentials, Refuse, Submitter, quoted


class ProxyFile(Credentials):
    """Reads proxies that users, or a cron job of the site, keep up to date on every worker's host."""

    def obtain(self, user: Submitter) -> Credential:
        return self._valid_for(user, self.settings.of(CredentialSettings).min_hours)

    def renew(self, user: Submitter) -> Credential:
        return self._valid_for(user, 0)

    def _valid_for(self, user: Submitter, hours: float) -> Credential:
        settings = self.settings.of(CredentialSettings)
        pattern = settings.proxy_file or ""
        if not re.fullmatch(r"\w[\w.@-]*", user.name):
            raise Refuse(f"The login {quoted(user.name)} cannot be part of a proxy file's name.")
        path = Path(pattern.replace("{user}", user.name)).expanduser().absolute()
        remedy = f"Make one with `voms-proxy-init -rfc -valid {settings.min_hours + 24:.0f}:00 -out {path}`."
        dn = (user.dn or settings.subjects.get(user.name)) if "{user}" in pattern else None
        try:
            if not path.is_file():
                raise Refuse(f"{user.name} has no proxy. {remedy}", "no_proxy")
            if path.stat().st_mode & 0o077:
                raise Refuse(f"Others have access to the proxy {path}; give it mode 600.", "bad_proxy")
            credential = read_proxy(path, self.settings, user.name, dn)
        except OSError as error:
            raise Refuse(f"The proxy {path} cannot be read: {error.strerror}.", "no_proxy") from None
        if not lasts(credential, hours):
            raise Refuse(f"The proxy of {user.name} {shortfall(credential, hours)}. {remedy}", "short_proxy")
        return credential
