from contextlib import suppress
from typing import Any

from worker.api import (
    FrontEnd,
    Frozen,
    JobSpec,
    NameTaken,
    ShellCommand,
    Submitter,
    TaskRequest,
    convert,
    task_name,
)


class Ticket(Frozen, frozen=True):
    number: int
    opened: float
    user: str
    command: str


class Tickets(FrontEnd):
    def receive(self, record: dict[str, Any], request_id: str | None) -> str:
        ticket = convert(record, Ticket)
        name = task_name(ticket.user, f"ticket{ticket.number}", ticket.opened)
        program, _, arguments = ticket.command.partition(" ")
        job = JobSpec(id="1", command=ShellCommand(executable=program, arguments=arguments))
        request = TaskRequest(name=name, user=Submitter(name=ticket.user), jobs=(job,), origin="tickets")
        with suppress(NameTaken):  # the same ticket again
            self.services.commands.submit(request)
        return name
