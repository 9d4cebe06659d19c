"""The real worker, with faults injected from outside: `celery -A tests.support.faulty_worker worker`.

A task whose name ends in `_<fault>-<point>` meets that fault at that point of its submission, once.
"""

import os
import signal
import threading
import time
from pathlib import Path

import structlog

from actions.splitter import Splitter
from worker.celery import app, services
from worker.condor.processes import CallFailed, Helper
from worker.engine.lease import Lease

__all__ = ["app"]

MARKS = Path(os.environ.get("FAULT_MARKS") or services.settings.home_path / "faults")
MARKS.mkdir(parents=True, exist_ok=True)


def _wanted(point):
    task = structlog.contextvars.get_contextvars().get("task") or ""
    fault, _, wanted_point = task.rpartition("_")[2].partition("-")
    if wanted_point != point:
        return None
    mark = Path(MARKS, task)
    if mark.exists() and not fault.startswith("always"):
        return None
    with mark.open("a") as file:
        file.write(f"{os.getpid()}\n")
    return fault.removeprefix("always")


def _strike(point, helper=None):
    fault = _wanted(point)
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "stall":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "hang":
        time.sleep(3600)
    elif fault == "lost":
        raise CallFailed("the reply was lost")
    elif fault == "abort":
        helper._process.send_signal(signal.SIGABRT)


def _crash_with(helper):
    helper._process.kill()
    os.kill(os.getpid(), signal.SIGKILL)


def call(helper, name, arguments, deadline_s, unpatched=Helper.call):
    _strike(f"before-{name}", helper)
    if _wanted(f"during-{name}"):
        threading.Timer(0.02, _crash_with, (helper,)).start()
    if _wanted(f"instead-of-{name}"):
        return None
    result = unpatched(helper, name, arguments, deadline_s)
    _strike(f"after-{name}", helper)
    return result


def update(lease, *arguments, unpatched=Lease.update, **options):
    before = lease.record
    after = unpatched(lease, *arguments, **options)
    if after.turns != before.turns:
        _strike(f"after-{before.step.actions[0]}")
    return after


def split(action, context, unpatched=Splitter.run):
    _strike("before-Splitter")
    return unpatched(action, context)


Helper.call = call
Splitter.run = split
Lease.update = update
