"""Calls the grid's command-line tools."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from plugins.credentials.settings import CredentialSettings
from worker.api import Fail, Retry, Settings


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
