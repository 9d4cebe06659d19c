"""Closes a task's blocks when it has ended. A later round has blocks of its own."""

from plugins.rucio_outputs import catalogue, names
from plugins.rucio_outputs.rules import noted_rules
from plugins.rucio_outputs.session import Session, is_set_up, session_for
from worker.api import EventKind, JobState, Listener, Record, Services, TaskEvent


class CloseBlocks(Listener):
    """Closes a task's blocks when it has ended. A later round has blocks of its own."""

    def in_use(self) -> bool:
        return is_set_up(self.settings)

    def hear(self, event: TaskEvent) -> None:
        record = self.services.store.get(event.task) if event.kind == EventKind.TASK_ENDED else None
        if not record or not record.ended or not noted_rules(self.services, record):
            return
        # After a kill, some files may still be in transfer. RucioTransfers closes the blocks after those.
        if not record.counts.get(JobState.TRANSFERRING):
            with session_for(self.services, self.services.store.request(record.name)) as session:
                close_blocks(self.services, session, record)


def close_blocks(services: Services, session: Session, record: Record) -> None:
    for container in noted_rules(services, record):
        for block in catalogue.contents(session, container):
            if names.round_of(block, record.name) in range(len(record.rounds)):
                catalogue.close(session, block)
