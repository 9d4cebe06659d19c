"""The commands that `status` suggests. Each can be copied and run unchanged."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from worker.client.names import request_name
from worker.client.view import TaskView
from worker.engine.admission import memory_cap
from worker.model import exit_codes
from worker.model.history import JobHistory
from worker.model.jobs import JobState
from worker.model.states import Status
from worker.settings.loading import load_settings


@dataclass(frozen=True)
class Situation:
    """What the suggested commands depend on, besides the task."""

    stack_is_stopped: bool = False
    shown: tuple[Path, ...] = ()
    """The --show of the command that had started the stack."""
    out: Path | None = None
    """The folder to which `run` has fetched the outputs."""


def next_commands(view: TaskView, situation: Situation) -> Iterator[str]:
    record, name = view.record, view.record.name
    show = "".join(f" --show {shlex.quote(str(path))}" for path in situation.shown)
    if record.status in (Status.SUBMITFAILED, Status.KILLFAILED):
        yield f"getlog {name}"
        if record.status is Status.KILLFAILED:
            yield f"kill {name}"
        elif not view.has_expired:
            yield f"resubmit {name}{show}"
        return
    if record.status is Status.SUBMITREFUSED:
        return
    if view.failed:
        yield f"getlog {name} --jobids {view.failed[0].id}"
    if record.recovered_as:
        yield f"status {record.recovered_as}"
    elif view.can_run_again and not view.has_expired:
        yield f"resubmit {name}{_higher_limits(view)}{show}"
    elif view.can_run_again and record.ended:
        yield f"recover {name}{show}"
    if not record.ended:
        yield f"up{show}" if situation.stack_is_stopped else f"status {name} --wait"
    elif any(job.state is JobState.FINISHED for job in view.jobs.values()):
        # getoutput fetches a task with its recoveries. Fetching a recovery elsewhere would double its data.
        first = name if situation.out else view.first_task  # after `run`, Redis may have stopped
        out = situation.out or Path("results", request_name(first))
        yield f"getoutput {first} --out {shlex.quote(str(out))}"


def _higher_limits(view: TaskView) -> str:
    """Return options that give more memory or time to jobs that ran out of it, within the limits."""
    settings, jobs = load_settings(), view.can_run_again
    options = ""
    if short := _removed_with(exit_codes.MEMORY, jobs):
        most = max(job.last_asked.memory_mb for job in jobs)
        cap = min(memory_cap(job.last_asked.cores, settings.limits, resubmit=True) for job in jobs)
        used = max(
            max(a.memory_mb or 0, job.last_asked.memory_mb) for job in short if (a := job.last_attempt)
        )
        wanted = math.ceil(min(used, cap) * settings.jobs.memory_factor / 100) * 100
        options += f" --maxmemory {min(max(wanted, most), cap)}" * (cap > most)
    if slow := [
        job for job in _removed_with(exit_codes.WALL_TIME, jobs) if not job.hung(settings.jobs.hung_below)
    ]:
        most, cap = max(job.last_asked.runtime_min for job in jobs), settings.limits.max_runtime_min
        wanted = math.ceil(max(job.last_asked.runtime_min for job in slow) * settings.jobs.runtime_factor)
        options += f" --maxjobruntime {min(max(wanted, most), cap)}" * (cap > most)
    return options


def _removed_with(code: int, jobs: list[JobHistory]) -> list[JobHistory]:
    return [job for job in jobs if job.last_attempt and job.last_attempt.exit_code == code]
