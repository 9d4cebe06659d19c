"""The Rucio rules for a task's outputs. An artifact of the task lists them, so that none is made twice."""

from plugins.rucio_outputs.catalogue import Rule, find_rule, make_rule
from plugins.rucio_outputs.session import Session
from worker.api import Frozen, Record, Services, replace

ARTIFACT = "rucio_rules"


class Noted(Frozen, frozen=True):
    rule: str
    round: int
    """The latest round whose jobs have used the rule."""


def noted_rules(services: Services, record: Record) -> dict[str, Noted]:
    """Return the rule that was made for each of the task's containers."""
    ref = record.artifacts.get(ARTIFACT)
    return services.artifacts.of(record.name).load(ref, dict[str, Noted]) if ref else {}


class OutputRules:
    """The rules for a task's outputs. An artifact of the task lists them, so that none is made twice."""

    def __init__(self, services: Services, session: Session, task: str, destination: str) -> None:
        self._services, self._session, self._task, self._destination = services, session, task, destination
        self._noted = noted_rules(services, services.store.require(task))

    def of(self, container: str, round_: int) -> Rule | None:
        """Return the container's rule, and create it for a round's first files.

        Returns None if somebody has deleted the rule since. Only a later round creates it again.
        """
        rule = find_rule(self._session, container, self._destination)
        if container in self._noted and self._noted[container].round >= round_:
            return rule
        rule = rule or make_rule(self._session, container, self._destination)
        self._note(container, Noted(rule.id, round_))
        return rule

    def _note(self, container: str, noted: Noted) -> None:
        is_new = container not in self._noted or self._noted[container].rule != noted.rule
        self._noted[container] = noted
        ref = self._services.artifacts.of(self._task).save(self._noted)
        event = f"The Rucio rule {noted.rule} keeps {self._session.scope}:{container} at {self._destination}."

        def change(record: Record) -> Record:
            record = replace(record, artifacts={**record.artifacts, ARTIFACT: ref})
            return record.with_event(event) if is_new else record

        self._services.store.update(self._task, change)
