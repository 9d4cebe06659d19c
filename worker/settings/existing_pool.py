"""The other defaults that `pool = "existing"` brings, and which pool a home last had a task for.

Each pool keeps its tasks in a folder of its own, so that no worker ever follows them at the wrong pool.
"""

import json
from pathlib import Path
from typing import Any

DEFAULTS: dict[str, Any] = {
    # A login node and its schedd are shared with other people, and the home may be on a network disk.
    "engine": {"processes": 1, "reconcile_interval_s": 5, "cleanup_interval_s": 300},
    "schedds": {"look_interval_s": 15, "collector_refresh_s": 60},
    "hooks": {"interval_s": 5},
}
"""The settings file and the variables override these."""

_MARK = "last-pool.json"


def last_pool(home: Path) -> str:
    return "existing" if (home / _MARK).exists() else "private"


def remember_pool(home: Path, pool: str) -> None:
    """Make it the pool of later commands that name none."""
    if pool == "existing":
        (home / _MARK).touch(0o600)
        (home / _MARK).write_text(json.dumps({"format": 1, "pool": pool}))
    else:
        (home / _MARK).unlink(missing_ok=True)
