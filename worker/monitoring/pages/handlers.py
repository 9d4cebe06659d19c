"""The request handlers, one for each URL."""

import re

from flower.views.workers import WorkersView

from worker.errors import quoted
from worker.model.request import ResubmitRequest
from worker.model.states import Status
from worker.monitoring.pages import controls, logs
from worker.monitoring.pages.base import Control, Page, Trouble
from worker.monitoring.pages.listing import Search, listing
from worker.monitoring.pages.overview import overview
from worker.monitoring.pages.task import JobFilter, task_details


class Home(WorkersView):  # type: ignore[misc]
    async def get(self) -> None:
        if "json" in self.request.arguments:  # programs ask Flower for its workers here
            await super().get()
        else:
            self.redirect(self.reverse_url("crab"))


class OverviewPage(Page):
    async def get(self) -> None:
        self.show("overview", view=await self.from_store(overview))


class ListPage(Page):
    async def get(self) -> None:
        statuses = tuple(text.upper() for text in self.get_query_arguments("status") if text)
        if unknown := set(statuses) - set(Status):
            raise Trouble(
                400, "Refused", f"status must be among {', '.join(Status)}; not {quoted(min(unknown))}."
            )
        texts = {field: self.get_query_argument(field, "") for field in ("q", "user", "schedd", "waiting")}
        search = Search(status=statuses, **texts)
        self.show("list", view=await self.from_store(listing, search, self.number("page", "page") or 1))


class TaskPage(Page):
    async def get(self, name: str) -> None:
        chosen = JobFilter(
            **{field: self.get_query_argument(field, "") for field in ("state", "cause", "job")}
        )
        view = await self.from_store(task_details, name, chosen, self.number("page", "page") or 1)
        offered = await self.from_store(controls.offered, view.record) if self.may_change else set()
        self.show("task", view=view, record=view.record, offered=offered)


class _Log(Page):
    def send(self, text: str) -> None:
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(text)


class TaskLog(_Log):
    async def get(self, name: str) -> None:
        self.send(await self.from_store(logs.task_log, name))


class JobLog(_Log):
    async def get(self, name: str, job: str, attempt: str) -> None:
        self.send(await self.from_store(logs.job_log, name, job, attempt, self.number("lines", "lines")))


class Kill(Control):
    async def post(self, name: str) -> None:
        await self.from_store(controls.kill, name, self.operator)
        self.redirect(self.address("crab-task", name), status=303)


class Resubmit(Control):
    async def post(self, name: str) -> None:
        wish = ResubmitRequest(
            job_ids=tuple(dict.fromkeys(re.findall(r"[^,\s]+", self.get_body_argument("jobs", "") or ""))),
            memory_mb=self.number("memory", "Memory"),
            runtime_min=self.number("runtime", "Run time"),
        )
        await self.from_store(controls.resubmit, name, self.operator, wish)
        self.redirect(self.address("crab-task", name), status=303)


class Drain(Control):
    drained = True

    async def post(self, schedd: str) -> None:
        await self.from_store(controls.set_drained, schedd, self.operator, self.drained)
        self.redirect(self.address("crab"), status=303)


class Resume(Drain):
    drained = False
