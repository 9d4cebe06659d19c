"""Finds out why voms-proxy-init failed, and whether the user can fix it."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import httpx

from plugins.credentials.settings import CredentialSettings
from plugins.credentials.tools import complaint
from worker.api import Refuse, Retry, Settings, SettingsError, https_client, replace

_GRID_AUTHORITIES = "/etc/grid-security/certificates"
_UNREADABLE = re.compile("incorrectly formatted|Error decoding AC")
_UNSIGNED_POLICY = re.compile(r"\bsign (the )?AUP", re.IGNORECASE)
_NOT_GRANTED = re.compile(
    "unknown to this VO|Unable to satisfy|not authorized|suspended|not active|Error decoding AC",
    re.IGNORECASE,
)


def voms_error(
    result: subprocess.CompletedProcess[str], proxy: Path, login: str, attributes: str, settings: Settings
) -> Refuse | Retry:
    """Return the error for a failed call that asked for `attributes`, as <vo>:<FQAN>, with `proxy`.

    The C client often hides the server's reason. It prints the same error for an unsigned usage policy as for
    the error page of a server that is down. In such cases we ask the server ourselves.
    """
    said = result.stderr + result.stdout
    reason = _servers_reason(proxy, attributes, settings) if _UNREADABLE.search(said) else None
    vo = attributes.partition(":")[0]
    sign = f"Sign the acceptable use policy (AUP) of {vo} on its IAM page, and try again."
    if _UNSIGNED_POLICY.search(reason or said):
        return Refuse(f"VOMS says that {login} must sign the usage policy. {sign}", "unsigned_policy")
    if _NOT_GRANTED.search(reason or said):
        return Refuse(
            f"VOMS does not grant {attributes} to {login}{f' ({reason})' if reason else ''}. Check your "
            f"membership, voGroup and voRole with `voms-proxy-init -voms {attributes}`.",
            "not_in_vo",
        )
    doubt = (
        " An unsigned usage policy (AUP) can look like this."
        if _UNREADABLE.search(said) and not reason
        else ""
    )
    return Retry(f"VOMS gave no attributes for {login}: {reason or complaint(result)}.{doubt}")


def _servers_reason(proxy: Path, attributes: str, settings: Settings) -> str | None:
    """Return the first error message that one of the VO's servers gives, or else an HTTP status."""
    vo, _, fqan = attributes.partition(":")
    authorities = settings.tls.ca or os.environ.get("X509_CERT_DIR", _GRID_AUTHORITIES)
    as_user = replace(settings.tls, certificate=str(proxy), key=None, ca=authorities)
    status = None
    with suppress(SettingsError), https_client(as_user, settings.of(CredentialSettings).timeout_s) as client:
        for server in _servers(vo, Path(settings.of(CredentialSettings).vomses or "/etc/vomses")):
            with suppress(httpx.RequestError, httpx.InvalidURL):
                reply = client.get(f"https://{server}/generate-ac", params={"fqans": fqan, "lifetime": 3600})
                if message := re.search("<error>.*?<message>([^<]+)<", reply.text, re.DOTALL):
                    return " ".join(message[1].split())[:300].rstrip(".")
                if reply.is_server_error:
                    status = f"{server} answers {reply.status_code} {reply.reason_phrase}"
    return status


def _servers(vo: str, vomses: Path) -> Iterator[str]:
    """Yield host:port from the lines "alias" "host" "port" "DN" "VO" of a file, or of a folder's files."""
    for file in sorted(vomses.glob("*")) if vomses.is_dir() else [vomses]:
        with suppress(OSError, ValueError):
            for line in file.read_text().splitlines():
                fields = shlex.split(line, comments=True)
                if len(fields) >= 5 and fields[0] == vo:
                    yield f"{fields[1]}:{fields[2]}"
