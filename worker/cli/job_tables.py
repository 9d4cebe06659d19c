"""The tables of `status`: attempts, sites, and what the jobs used."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from worker.cli.common import table
from worker.client.usage import Usage
from worker.model.exit_codes import OTHER_REMOVAL
from worker.model.history import JobHistory
from worker.model.jobs import Attempt, JobState, Resources

_NONE = Attempt(retry=0, exit_code=0)
_UNITS = {"maxMemoryMB": "MB", "maxJobRuntimeMin": "min", "numCores": "core(s)"}


def _last(job: JobHistory) -> Attempt:
    return job.last_attempt or _NONE


def _cpu_share(attempt: Attempt) -> float:
    return ((attempt.cpu_user_s or 0) + (attempt.cpu_system_s or 0)) / (attempt.wall_s or 1)


ORDERS: dict[str, Callable[[JobHistory], Any]] = {
    "state": lambda job: job.state,
    "site": lambda job: job.node.site or "",
    "runtime": lambda job: _last(job).wall_s or 0,
    "memory": lambda job: _last(job).memory_mb or 0,
    "cpu": lambda job: _cpu_share(_last(job)),
    "retries": lambda job: len(job.attempts),
    "waste": lambda job: sum(attempt.wall_s or 0 for attempt in job.attempts if attempt.exit_code),
    "exitcode": lambda job: _last(job).exit_code,
}


def _asked(asked: Resources) -> str:
    text = f"{asked.memory_mb} MB, {asked.runtime_min} min, {asked.cores} core(s), priority {asked.priority}"
    lists = {"at": asked.whitelist, "not at": (*(asked.blacklist or ()), *asked.avoid)}
    return text + "".join(f", {word} {' '.join(sites)}" for word, sites in lists.items() if sites)


def attempts_table(jobs: Iterable[JobHistory]) -> str:
    rows = [["  Job", "Round", "Asked for", "Site", "Used", "Outcome"]]
    for job in jobs:
        for round_, node in job.parts:
            start = [f"  {job.id}", str(round_.number), _asked(node.asked)]
            for attempt in node.attempts:
                used = f"{attempt.memory_mb or 0:.0f} MB, {attempt.wall_s or 0:.0f} s"
                outcome = f"exit code {attempt.exit_code}" if attempt.exit_code else "finished"
                message = attempt.message.strip().partition("\n")[0]
                rows.append(
                    [*start, attempt.site or "-", used, f"{outcome}: {message}" if message else outcome]
                )
            last_code = node.attempts[-1].exit_code if node.attempts else None
            repeats_the_attempt = node.state is JobState.KILLED and last_code == OTHER_REMOVAL
            if (node.note and not repeats_the_attempt) or not node.state.final:
                rows.append(
                    [*start, node.site or "-", "-", f"{node.state}: {node.note}" if node.note else node.state]
                )
    return table(rows)


def sites_table(jobs: Iterable[JobHistory]) -> str:
    at: dict[str, list[Attempt]] = defaultdict(list)
    for job in jobs:
        for attempt in job.attempts:
            at[attempt.site or "unknown"].append(attempt)
    rows = [["  Site", "Finished", "Failed", "Wall time"]]
    for site, attempts in sorted(at.items()):
        failed = sum(attempt.exit_code != 0 for attempt in attempts)
        wall = _duration(sum(attempt.wall_s or 0 for attempt in attempts))
        rows.append([f"  {site}", str(len(attempts) - failed), str(failed), wall])
    return table(rows)


def usage_lines(usage: Usage) -> Iterator[str]:
    yield f"\nUsed by {usage.jobs} finished job(s):"
    yield f"  Memory  {usage.median_memory_mb:.0f} MB as a rule, {usage.max_memory_mb:.0f} MB at most"
    yield f"  Time    {_duration(usage.median_wall_s)} as a rule, {_duration(usage.max_wall_s)} at most"
    yield f"  CPU     {usage.busy_cores:.0%} of one core"
    if usage.advised:
        advice = (f"{value} {_UNITS[key]} ({key})" for key, value in usage.advised.items())
        yield f"  For such jobs, ask for {', '.join(advice)}."


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
