"""What the jobs of stored tasks need to see again when a local stack is started anew."""

import getpass
from pathlib import Path
from typing import Any

from worker.engine.each_task import only_this_task
from worker.model.request import LOCAL
from worker.services import Services
from worker.stack.task_paths import with_cmssw, with_local_paths
from worker.store import keys


def unfinished_tasks(services: Services) -> list[str]:
    names: Any = services.redis.zdiff([keys.ALL, keys.ENDED])
    return [name.decode() for name in names]


def inputs_of(services: Services, names: list[str]) -> list[Path]:
    """Return the local files that `run` showed to the jobs of these tasks.

    Only the caller's own tasks from the command line count. No other task may choose what jobs can read.
    """
    found: list[Path] = []
    for name in names:
        with only_this_task(services, name, "The task's input files cannot be shown to its jobs"):
            request = services.store.request(name)
            if (request.origin, request.user.name) != (LOCAL, getpass.getuser()):
                continue
            paths = with_local_paths(request, Path(), services.artifacts.of(name), anchor=False)[1]
            if request.payload.release:
                paths = with_cmssw(paths, services.settings.stageout.cms_setup)
            found += paths.found
    return found
