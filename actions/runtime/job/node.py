"""What HTCondor gives a job on its node: the site's name, a token, and Chirp to edit the job's ad."""

import contextlib
import fnmatch
import os
import re
import socket
from pathlib import Path
from typing import Any, List, Mapping, Optional

CHIRP_TIMEOUT_S = 20


def _file_named_by(variable: str) -> str:
    try:
        return Path(os.environ[variable]).read_text(encoding="utf-8", errors="replace")
    except (KeyError, OSError):
        return ""


def site_name() -> Optional[str]:
    ad = _file_named_by("_CONDOR_MACHINE_AD")
    found = re.search(r'^GLIDEIN_CMSSite\s*=\s*"(.*)"\s*$', ad, re.IGNORECASE | re.MULTILINE)
    return found[1] if found else None


def token_file(token: Optional[Mapping[str, Any]], site: Optional[str], start: Path) -> Optional[Path]:
    """Return the schedd's token, if it has come and this site is to use it."""
    if not token or not any(fnmatch.fnmatchcase(site or "", pattern) for pattern in token["sites"]):
        return None
    # In a container the variable may still name the folder as it is outside.
    folders = filter(None, (os.environ.get("_CONDOR_CREDS"), str(start / ".condor_creds")))
    paths = (Path(folder, f"{token['service']}.use") for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and path.stat().st_size), None)


def chirp_contact(start: Path) -> List[str]:
    """Return the starter's host, port and cookie. They are read early, since a script may remove the file."""
    with contextlib.suppress(OSError):
        return (_file_named_by("_CONDOR_CHIRP_CONFIG") or (start / ".chirp.config").read_text()).split()
    return []


def chirp_exit_code(contact: List[str], code: int) -> None:
    """Put the full exit code into the job's ad, as condor_chirp would. Few containers have that program.

    Only monitoring reads it, so a failure is ignored.
    """
    with contextlib.suppress(OSError, ValueError):
        host, port, cookie = contact
        with socket.create_connection((host, int(port)), CHIRP_TIMEOUT_S) as starter:
            for request in (f"cookie {cookie}", f"set_job_attr_delayed Chirp_CRAB3_Job_ExitCode {code}"):
                starter.sendall(f"{request}\n".encode())
                starter.recv(64)
