"""A crabserver task record in a file, as a task format."""

import json
import re

from plugins.crabserver.cache import sandbox_too_large
from plugins.crabserver.fields import read_heading
from plugins.crabserver.translate import resubmit_request, task_request
from worker.api import (
    LOCAL,
    MB,
    Command,
    Refuse,
    ResubmitRequest,
    TaskFile,
    TaskFormat,
    TaskRequest,
    check_json,
    check_sandbox,
    replace,
)

_RECORD_KEY = re.compile(r'"tm_task(name|_command)"\s*:', re.IGNORECASE)


class RecordFormat(TaskFormat):
    """Reads a task record from a file, and its sandbox from beside it. crabserver never hears of the task."""

    def recognises(self, file: TaskFile) -> bool:
        return file.text.lstrip().startswith("{") and bool(_RECORD_KEY.search(file.text))

    def read(self, file: TaskFile) -> TaskRequest:
        check_json(file.text, str(file.path))
        try:
            row = json.loads(file.text)
        except (ValueError, RecursionError) as error:
            raise Refuse(f"{file.path} is not valid JSON: {error}.") from None
        heading = read_heading(row)
        command = heading.command()
        if command is not Command.SUBMIT:
            options = _as_options(resubmit_request(row)) if command is Command.RESUBMIT else ""
            raise Refuse(
                f"This record is a {command} command, and describes no new task. "
                f"It means: taskworker {command.lower()} {heading.tm_taskname}{options}"
            )
        request = task_request(row)
        local = replace(request, origin=LOCAL, remote_sandbox=None)
        if request.remote_sandbox is None:
            return local
        sandbox = file.path.with_name(request.remote_sandbox)
        if not sandbox.is_file():
            warning = f"The jobs have no sandbox: there is no {sandbox.name} beside the record."
            return replace(local, warnings=(*local.warnings, warning))
        if sandbox.stat().st_size > self.settings.limits.max_sandbox_mb * MB:
            raise sandbox_too_large(self.settings.limits.max_sandbox_mb)
        check_sandbox(sandbox, self.settings.limits)
        return replace(local, sandbox=file.artifacts.put_file(sandbox))


def _as_options(request: ResubmitRequest) -> str:
    options = {
        "jobids": ",".join(request.job_ids) or None,
        "maxmemory": request.memory_mb,
        "maxjobruntime": request.runtime_min,
        "priority": request.priority,
        "sitewhitelist": request.whitelist and repr(",".join(request.whitelist)),
        "siteblacklist": request.blacklist and repr(",".join(request.blacklist)),
    }
    return "".join(f" --{name} {value}" for name, value in options.items() if value not in (None, ()))
