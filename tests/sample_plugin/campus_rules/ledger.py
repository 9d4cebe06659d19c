from pathlib import Path

from campus_rules.rules import Rules
from worker.api import EventKind, Listener, TaskEvent


class Ledger(Listener):
    def hear(self, event: TaskEvent) -> None:
        folder = self.settings.of(Rules).ledger
        if folder and event.kind == EventKind.TASK_ENDED:
            Path(folder, event.task).write_text(f"{event.user} {event.status}\n")  # safe to repeat
