"""Every call that leaves a worker passes through here, where a fault may be waiting for it."""

import contextvars
from collections import Counter, defaultdict, deque
from contextlib import contextmanager
from typing import NamedTuple

CALL_S = 0.001
RUNS_AWAITED = 6
"""A trap for a recurring action is dropped after this many runs that did not reach it."""


class Crash(BaseException):
    """The process is gone. So that no cleanup of it has any effect, its further calls raise this too."""


class Trap(NamedTuple):
    """What a run meets at its `call`-th call, from 0, to redis, a script in it, a schedd or the store.

    `fault` is one of those below, or an event of the World that comes in between, such as ("kill", 0).
    """

    channel: str
    call: int
    fault: str | tuple


FAULTS = ("crash before", "crash after", "refused", "reply lost", "late")
"""A late call times out, and takes effect afterwards. Only schedds do that."""
GOOD_RUN = Trap("nothing", 0, "nothing")


class Run:
    """One message, one recurring action or one command."""

    def __init__(self, name, task=None, trap=None):
        self.name, self.task, self.trap = name, task, trap
        self.calls = Counter()
        self.dead = self.struck = False
        self.troubles = set()
        """Their kinds: "death", "store", or the name of a schedd."""
        self.heard = set()
        """The schedds that have answered its queries."""


class Faults:
    def __init__(self, story, happen, troubled):
        self._story = story
        self._happen = happen
        self._troubled = troubled
        self._traps = defaultdict(deque)
        self._missed = Counter()
        self.runs = []
        """The present run, after the one that it has interrupted."""
        self.struck = Counter()

    def lay(self, name, traps):
        """The next runs of that name meet one each."""
        self._traps[name].extend(traps)

    def clear(self):
        self._traps.clear()

    @contextmanager
    def suspended(self):
        runs, self.runs[:] = list(self.runs), ()
        yield
        self.runs[:] = runs

    def perform(self, name, work, task=None):
        """Return what `work` does, or None if it crashed."""
        waiting = None if self.runs else self._traps.get(name)
        run = Run(name, task, waiting[0] if waiting else None)
        self.runs.append(run)
        result = None
        try:
            result = contextvars.Context().run(work)
        except Crash:
            pass
        finally:
            self.runs.pop()
            if waiting and self._is_spent(run, result):
                waiting.popleft()
                self._missed[name] = 0
        return result

    def _is_spent(self, run, result):
        if run.struck or run.task:
            return run.struck or result != "dropped"
        self._missed[run.name] += 1
        return run.trap is GOOD_RUN or self._missed[run.name] >= RUNS_AWAITED

    def trouble(self, kind, run=None):
        run = run or self.runs[-1]
        if run.task and kind not in run.troubles:
            self._troubled(run.task, kind)
        run.troubles.add(kind)

    def call(self, channel, do, fail, defer=None):
        """`fail(timed_out)` returns the error that this channel raises."""
        if not self.runs:
            return do()
        run = self.runs[-1]
        if run.dead:
            raise Crash
        self._story.now += CALL_S
        trap = run.trap
        if trap is None or trap.channel != channel:
            return do()
        run.calls[channel] += 1
        if run.calls[channel] != trap.call + 1:
            return do()
        run.struck = True
        self._story.tell(run.name, trap)
        return self._strike(run, trap.fault, do, fail, defer)

    def _strike(self, run, fault, do, fail, defer):
        self.struck[fault if fault in FAULTS else "interruption"] += 1
        if fault not in FAULTS:
            self._happen(*fault)
            return do()
        try:
            if fault in ("crash after", "reply lost"):
                do()
            elif fault == "late" and defer:
                defer(do)
        finally:
            if fault.startswith("crash"):
                run.dead = True
                self.trouble("death")
                raise Crash
        raise fail(fault != "refused")
