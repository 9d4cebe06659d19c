"""Reads a proxy file and checks that jobs can use it. The plugin `file` needs no more than that."""

import os
import re
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from plugins.settings import CredentialSettings
from worker.api import Credential, Credentials, Fail, Refuse, Retry, Settings, Submitter, quoted


def call(command: Sequence[str], settings: Settings, **identity: str) -> subprocess.CompletedProcess[str]:
    """Run a tool with the X509_USER_* variables in `identity`. It never sees those of the worker."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("X509_USER_")}
    if settings.tls.ca and Path(settings.tls.ca).is_dir():
        environment["X509_CERT_DIR"] = settings.tls.ca
    if voms_folder := settings.of(CredentialSettings).voms_folder:
        environment["X509_VOMS_DIR"] = voms_folder
    timeout_s = settings.of(CredentialSettings).timeout_s
    try:
        return subprocess.run(
            command,
            env=environment | identity,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
            # Without a terminal, a tool that wants a pass phrase fails and does not wait for one.
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise Retry(f"{command[0]} got no answer within {timeout_s:g} s.") from None
    except OSError as error:
        raise Fail(f"This TaskWorker cannot run {command[0]}: {error.strerror}.") from None


def complaint(result: subprocess.CompletedProcess[str]) -> str:
    """Return what a tool said, in one line and without the dots that show its progress."""
    return " ".join(re.sub(r"[.+*]{4,}", "", result.stderr or result.stdout).split())[:400].rstrip(".")


_PROXY_INFO = "1.3.6.1.5.5.7.1.14"
_VOMS_ATTRIBUTES = "1.3.6.1.4.1.8005.100.100.5"
_LIMITED_POLICY = bytes.fromhex("060b2b060104019b5001010109")  # 1.3.6.1.4.1.3536.1.1.1.9 in DER


def read_proxy(path: Path, settings: Settings, login: str, dn: str | None) -> Credential:
    """Refuse the file unless it holds an unlimited RFC 3820 proxy and its key, issued to `dn` if given."""
    what = f"The proxy of {login}"
    content = path.read_bytes()
    try:
        chain = x509.load_pem_x509_certificates(content)
        extensions = [
            {item.oid.dotted_string: item.value for item in certificate.extensions} for certificate in chain
        ]
        key = load_pem_private_key(content, None, unsafe_skip_rsa_key_validation=True)
    except (ValueError, TypeError, x509.DuplicateExtension):
        raise Refuse(
            f"{what} is not a PEM file of certificates and an unencrypted key.", "bad_proxy"
        ) from None
    if key.public_key() != chain[0].public_key():
        raise Refuse(f"{what} holds the key of another certificate.", "bad_proxy")
    if _PROXY_INFO not in extensions[0]:
        raise Refuse(f"{what} is not an RFC 3820 proxy. Make one with `voms-proxy-init -rfc`.", "bad_proxy")
    policies = [found[_PROXY_INFO].public_bytes() for found in extensions if _PROXY_INFO in found]
    if any(_LIMITED_POLICY in policy for policy in policies):
        raise Refuse(f"{what} is a limited proxy, which may not start jobs. Use a full one.", "limited_proxy")
    owner = chain[len(policies) - 1].issuer
    if dn and not _is_named(owner, dn):
        raise Refuse(f"{what} belongs to {owner.rfc4514_string()}, not to {dn}.", "bad_proxy")

    expires = min(certificate.not_valid_after_utc.timestamp() for certificate in chain)
    if expires <= time.time() or not any(_VOMS_ATTRIBUTES in found for found in extensions):
        return Credential(path, (), expires)
    groups, seconds_left = _voms_attributes(path, settings)
    return Credential(path, groups, min(expires, time.time() + seconds_left))


def lasts(credential: Credential, hours: float) -> bool:
    return credential.expires is None or credential.expires - time.time() > hours * 3600


def shortfall(credential: Credential, hours: float) -> str:
    """Return the words that follow "The proxy of X" when it is valid for less than `hours`."""
    minutes = int(((credential.expires or 0) - time.time()) // 60)
    left = f"has {minutes // 60} h {minutes % 60} min left" if minutes > 0 else "has expired"
    return f"{left}, and a submission needs {hours:g} h" if hours else left


def _is_named(owner: x509.Name, dn: str) -> bool:
    """Return whether `dn` names the owner.

    Only the values are compared, because programs name the attributes differently. Some also write accented
    letters as hexadecimal escapes.
    """
    plain = re.sub(rb"\\x([0-9A-Fa-f]{2})", lambda code: bytes([int(code[1], 16)]), dn.encode())
    parts = "".join(rf"/[\w.]+={re.escape(str(part.value))}" for part in owner)
    return bool(re.fullmatch(rf"{parts}(/CN=(\d+|proxy))*", plain.decode(errors="replace")))


def _voms_attributes(path: Path, settings: Settings) -> tuple[tuple[str, ...], int]:
    result = call(["voms-proxy-info", "-file", str(path), "-fqan", "-actimeleft"], settings)
    lines = [line.strip() for line in result.stdout.splitlines()]
    seconds = [int(line) for line in lines if line.isdecimal()]
    if not seconds:
        raise Fail(f"This TaskWorker cannot read a proxy's VOMS attributes: {complaint(result)}.")
    groups = (re.sub("/(Role|Capability)=[^/]*", "", line) for line in lines if line.startswith("/"))
    return tuple(dict.fromkeys(groups)), min(seconds)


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
