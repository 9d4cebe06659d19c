"""Which part of a deployment has used how much CPU time."""

from collections import Counter
from contextlib import suppress

import psutil


def worker_processes(worker):
    main = psutil.Process(worker.process.pid)
    yield "main", main
    for child in main.children():
        yield "housekeeper" if "worker.housekeeping" in child.cmdline() else "pool", child
        yield from (("helpers", helper) for helper in child.children())


def _processes(service):
    yield "redis", psutil.Process(service.redis.process.pid)
    for worker in service.workers:
        yield from worker_processes(worker)
    for daemon in ("schedd", "startd"):
        for process in service.pool.processes(f"condor_{daemon}"):
            with suppress(psutil.NoSuchProcess):  # a schedd forks for each query
                if process.parent().name() == "condor_master":
                    yield daemon, process


def cpu_by_part(service):
    """In seconds. A daemon's ended children are shadows and DAGMan, or starters and jobs."""
    used = Counter(machine=psutil.cpu_times().user + psutil.cpu_times().system)
    for part, process in _processes(service):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            used[part] += times.user + times.system
            if part in ("pool", "housekeeper"):  # helpers that were no longer needed
                used["helpers"] += times.children_user + times.children_system
            if part in ("schedd", "startd"):
                used[f"{part}'s children"] += times.children_user + times.children_system
    return used


def shares(after, before, count):
    each = {part: (seconds - before[part]) / count * 1000 for part, seconds in after.items()}
    return ", ".join(f"{part} {ms:.1f}" for part, ms in each.items() if ms >= 0.05)
