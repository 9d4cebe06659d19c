"""How commands read task files."""

from worker.settings.base import Seconds, Section


class TaskFileSettings(Section, frozen=True):
    """How commands read task files. Workers never read one."""

    run_python: bool = True
    """Whether a `crabConfig.py`, or the file in `psetName`, is run. It can do all that the caller can, so
    switch this off where commands are run with the service's secrets."""
    time_limit_s: Seconds = 300
    """Such a file is stopped after this long."""
