"""The secrets and service files that no job may see, even within a folder that jobs are shown."""

import os
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from worker.contracts.registry import SETTINGS
from worker.settings import Settings
from worker.settings.loading import CONFIG_VARIABLE

_VARIABLES = (
    CONFIG_VARIABLE,
    "CONDOR_CONFIG",
    "X509_USER_PROXY",
    "X509_USER_CERT",
    "X509_USER_KEY",
    "BEARER_TOKEN_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
)
_USUAL = ("~/.globus", "~/.condor", "~/.aws", "~/.ssh", "~/.gnupg", "/etc/condor", "/etc/grid-security")


def hidden_paths(settings: Settings) -> set[Path]:
    """Return real paths. Some may not exist yet."""
    usual = (*_USUAL, Settings().home, f"/tmp/x509up_u{os.getuid()}", f"/tmp/bt_u{os.getuid()}")
    names = [
        settings.home,
        settings.condor_config,
        settings.tls.certificate,
        settings.tls.key,
        *(name for table in SETTINGS.entries() for name in settings.of(SETTINGS.load(table)).private_files()),
        *_redis_files(settings.redis_url or ""),
        (settings.artifacts_url or "").removeprefix("file://"),
        *map(os.environ.get, _VARIABLES),
        *(name for name in usual if os.path.exists(os.path.expanduser(name))),
    ]
    return {Path(os.path.realpath(os.path.expanduser(name))) for name in names if name and "://" not in name}


def _redis_files(url: str) -> list[str]:
    parts = urlsplit(url)
    socket = [unquote(parts.path)] if parts.scheme == "unix" else []
    return socket + parse_qs(parts.query).get("ssl_keyfile", [])
