"""The other defaults that `pool = "existing"` brings, and which pool a home last had a task for.

Each pool keeps its tasks in a folder of its own, so that no worker ever follows them at the wrong pool.
"""

import json
from pathlib import Path
from typing import Any

from worker.model.run_time import NO_TIME_LIMIT_MIN
from worker.settings.core import JobSettings

_NO_LIMIT = 2**40
_NOT_SHARED = 10044
"""The exit code of a job whose node does not see the user's files. Another node may."""

DEFAULTS: dict[str, Any] = {
    # A login node and its schedd are shared with other people, and the home may be on a network disk.
    "engine": {"processes": 1, "reconcile_interval_s": 5, "cleanup_interval_s": 300},
    "schedds": {"look_interval_s": 15},
    "hooks": {"interval_s": 5, "keep_days": 1},
    # The pool's rules count, and not CRAB's.
    "limits": {
        **dict.fromkeys(("max_memory_mb", "max_resubmit_memory_mb", "memory_per_core_mb"), _NO_LIMIT),
        "max_cores": 2**20,
        "max_runtime_min": NO_TIME_LIMIT_MIN,
        "lifetime_days": 365,
    },
    "jobs": {
        "max_disk_kb": _NO_LIMIT,
        "max_raises": 3,
        "max_idle_days": 365,
        "retry_delay_s": 60,
        "gather_s": 60,
        "retry_exit_codes": [*JobSettings().retry_exit_codes, _NOT_SHARED],
    },
    "jdl": {
        "default_cpu_time": 60 * NO_TIME_LIMIT_MIN,
        "cpu_time_bounds": [1, 60 * NO_TIME_LIMIT_MIN],
        "processor_bounds": [1, 2**20],
    },
    "sites": {"accounting_group": ""},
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
