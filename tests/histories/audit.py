"""Counts the inputs that a task's fetched outputs name, and sets them against what the service says."""

from collections import Counter
from contextlib import contextmanager

from tests.histories.wrapper import DOOR, event_name
from worker.api import Status
from worker.client.fetch import save_outputs
from worker.results.outputs import IN_THE_STORE, outputs_of


class Audit:
    def __init__(self, world, folder):
        self._world, self._folder, self._require = world, folder, world.story.require

    def read_by(self, task):
        """Fetch a task and its recoveries, into the folder that has whatever was fetched of it before.

        Outputs at the storage site are read there, from where the service lists them.
        """
        out = self._folder / task.name
        with self._undisturbed():
            fetched = save_outputs(self._world.service.client, task.name, out)
            listed = outputs_of(self._world.service.client, task.name).outputs
        self._require(not fetched.damaged, f"{task} has outputs that cannot be fetched: {fetched.damaged}")
        self._require(not fetched.changed, f"{task} has stale outputs that were left: {fetched.changed}")
        outputs = [path.read_bytes() for path in out.rglob("*.txt")]
        stored = (file.location.removeprefix(DOOR) for file in listed if file.location != IN_THE_STORE)
        outputs += [self._world.ledger.at_the_site[lfn] for lfn in stored]
        return Counter(line for output in outputs for line in output.decode().splitlines())

    def check(self, task, record):
        family = [other for other in self._world.ledger.tasks.values() if other.first is task.first]
        if any(other.files_deleted for other in family) or not record.rounds:
            return
        read = self.read_by(task)
        with self._undisturbed():
            said = outputs_of(self._world.service.client, task.name)
        self._world.ledger.tally["audits"] += 1
        is_whole = read == Counter(task.inputs)
        rest, listed = sorted({*task.inputs} - {*read}), sorted(_names(said.missing))
        if not any(other.excuse for other in family):
            extra = read - Counter(task.inputs)
            self._require(not extra, f"The outputs of {task} hold too much: {sorted(extra)}.")
            is_completed = record.status is Status.COMPLETED
            self._require(is_whole or not is_completed, f"{task} is COMPLETED, and its outputs lack {rest}.")
            self._require(listed == rest, f"The outputs of {task} lack {rest}, and it lists {listed}.")
        self._require(is_whole or not said.complete, f"The data of {task} is called whole, and is {read}.")
        self._require(said.complete or not is_whole, f"The data of {task} is whole. {said.verdict}")

    @contextmanager
    def _undisturbed(self):
        store = self._world.store
        was_down, store.down = store.down, False
        with self._world.faults.suspended():
            yield
        store.down = was_down


def _names(missing):
    for part in missing:
        if part.file:
            yield part.file
        for first, last in (pair for ranges in (part.lumis or {}).values() for pair in ranges):
            yield from map(event_name, range(first, last + 1))
