"""Keeps jobs running for as long as a test needs them to, however slow the machine is."""

import random
from contextlib import suppress

import psutil

from tests.support.waiting import eventually


class Gate:
    """Jobs wait in a `sleep` of a length that is theirs alone, until the test ends it."""

    def __init__(self, pool):
        self._pool = pool
        self._seconds = str(random.SystemRandom().randrange(10**6, 10**7))
        self.wait = f"sleep {self._seconds} || true\n"

    def before(self, job_id):
        return f'[ "$1" != {job_id} ] || {self.wait}'

    def waiting(self):
        found = []
        for process in self._pool.processes("sleep"):
            with suppress(psutil.Error):
                found += [process] if process.cmdline() == ["sleep", self._seconds] else []
        return found

    def reached(self, jobs=1):
        return eventually(lambda: len(found := self.waiting()) == jobs and found, "the jobs at the gate")

    def open(self, jobs=1):
        for process in self.reached(jobs):
            process.terminate()
