"""Closes a task's blocks when it has ended. A later round has blocks of its own."""

from plugins.rucio_outputs import catalogue, names
from plugins.rucio_outputs.rules import noted_rules
from plugins.rucio_outputs.session import is_set_up, session_for
from worker.api import EventKind, JobState, Listener, TaskEvent, job_histories


class CloseBlocks(Listener):
    def in_use(self) -> bool:
        return is_set_up(self.settings)

    def hear(self, event: TaskEvent) -> None:
        record = self.services.store.get(event.task) if event.kind == EventKind.TASK_ENDED else None
        if not record or not record.ended or not (containers := noted_rules(self.services, record)):
            return
        jobs = job_histories(*self.services.store.snapshot(record.name)).values()
        if any(job.state is JobState.TRANSFERRING for job in jobs):  # killed, with files still to come
            return
        with session_for(self.services, self.services.store.request(record.name)) as session:
            for container in containers:
                for block in catalogue.contents(session, container):
                    if names.round_of(block, record.name) in range(len(record.rounds)):
                        catalogue.close(session, block)
