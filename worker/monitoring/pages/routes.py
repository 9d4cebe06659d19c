"""Our request handlers, and the patches that add them and our templates to Flower before it starts."""

import asyncio
import hmac
import re
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import flower.urls
import flower.views
from flower.views.monitor import Metrics
from flower.views.workers import WorkersView
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel
from redis.backoff import NoBackoff
from tornado.template import BaseLoader, Template
from tornado.web import RequestHandler, StaticFileHandler, authenticated, url

from worker.errors import quoted
from worker.model.request import ResubmitRequest
from worker.model.states import Status
from worker.monitoring.flower_login import USER
from worker.monitoring.pages import controls, job, ledger, task
from worker.monitoring.pages.base import Control, Page, Trouble
from worker.monitoring.pages.campaign import SampleFilter, campaign_details
from worker.monitoring.pages.listing import Search, listing, paged
from worker.monitoring.pages.overview import overview
from worker.monitoring.pages.task import JobFilter, task_details
from worker.services import Services
from worker.settings import Settings
from worker.store.campaigns import whole_name
from worker.store.sentinel import TIMEOUT_S, SentinelUrl


class Home(WorkersView):  # type: ignore[misc]
    async def get(self) -> None:
        if "json" in self.request.arguments:  # programs ask Flower for its workers here
            await super().get()
        else:
            self.redirect(self.reverse_url("crab"))


class LogIn(RequestHandler):
    """Hands a login back to the browser that sent it, for its script to try. It gives and checks nothing."""

    def check_xsrf_cookie(self) -> None:
        """The form is in a file."""

    def post(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.set_header("Content-Security-Policy", "default-src 'self'; frame-ancestors 'none'")
        self.render("crab/login.html", user=USER, password=self.get_body_argument("password"))


class OverviewPage(Page):
    standstill = ""  # its verdict says it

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
        pages = {
            field: self.number(field, field) or 1 for field in ("page", "missing", "outputs", "causes_page")
        }
        causes = self.get_query_argument("causes", "")
        view = await self.from_store(task_details, name, chosen, pages["page"], bool(causes))
        offered = (
            await self.from_store(controls.offered, view.record, view.jobs.index)
            if self.may_change
            else set()
        )
        query = vars(chosen) | {"causes": causes} | {field: n for field, n in pages.items() if n > 1}
        asked = {"chosen": chosen, "pages": pages, "query": query, "paged": paged}
        self.show("task", view=view, record=view.record, offered=offered, **asked)


class JobPage(Page):
    async def get(self, name: str, job_id: str) -> None:
        view = await self.from_store(job.job_details, name, job_id)
        self.show("job", view=view, record=view.record)


class ReadApart(Page):
    """Starts a reading, unless the same is under way, and answers when that is done."""

    PATIENCE_S = 8
    """A browser has few connections to a host, so none may wait for long."""
    _under_way: ClassVar[dict[tuple[str, ...], "asyncio.Task[None]"]] = {}

    async def get(self, *subject: str) -> None:
        if subject not in self._under_way:
            self._under_way[subject] = asyncio.create_task(self._read(subject))
        await asyncio.wait([self._under_way[subject]], timeout=self.PATIENCE_S)
        self.set_status(204)

    async def _read(self, subject: tuple[str, ...]) -> None:
        try:
            with suppress(Trouble):  # the page itself says so when it refreshes
                await self.from_store(job.read_log if subject[1:] else ledger.read_ledger, *subject)
        finally:
            del self._under_way[subject]


class _Log(Page):
    def send(self, text: str) -> None:
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(text)


class TaskLog(_Log):
    async def get(self, name: str) -> None:
        self.send(await self.from_store(task.task_log, name))


class JobLog(_Log):
    async def get(self, name: str, job_id: str, attempt: str) -> None:
        self.send(await self.from_store(job.stored_log, name, job_id, attempt, self.number("lines", "lines")))


class RunningLog(_Log):
    async def get(self, name: str, job_id: str) -> None:
        self.send(await self.from_store(job.running_log, name, job_id))


class Kill(Control):
    async def post(self, name: str) -> None:
        await self.from_store(controls.kill, name, self.operator)
        self.redirect(self.address("crab-task", name), status=303)


class Resubmit(Control):
    async def post(self, name: str) -> None:
        request = ResubmitRequest(
            job_ids=await self.from_store(controls.named_jobs, name, self.get_body_argument("jobs", "")),
            memory_mb=self.number("memory", "Memory"),
            runtime_min=self.number("runtime", "Run time"),
        )
        await self.from_store(controls.resubmit, name, self.operator, request)
        self.redirect(self.address("crab-task", name), status=303)


class CampaignPage(Page):
    async def get(self, user: str, name: str) -> None:
        chosen = SampleFilter(**{field: self.get_query_argument(field, "") for field in ("status", "cause")})
        page = self.number("page", "page") or 1
        view = await self.from_store(campaign_details, whole_name(user, name), chosen, page)
        offered = controls.offered_for(view.samples) if self.may_change else set()
        said = self.outcome_of(self.get_query_argument("press", ""), controls.for_campaign)
        self.show("campaign", view=view, user=user, name=name, offered=offered, said=said)


class KillCampaign(Control):
    def wish(self) -> ResubmitRequest | None:
        return None

    async def post(self, user: str, name: str) -> None:
        await self.from_store(controls.for_campaign, whole_name(user, name), self.operator, self.wish())
        self.redirect(self.address("crab-campaign", user, name, press=self.press), status=303)


class ResubmitCampaign(KillCampaign):
    def wish(self) -> ResubmitRequest:
        return ResubmitRequest(
            memory_mb=self.number("memory", "Memory"), runtime_min=self.number("runtime", "Run time")
        )


class Drain(Control):
    drained = True

    async def post(self, schedd: str) -> None:
        await self.from_store(controls.set_drained, schedd, self.operator, self.drained)
        self.redirect(self.address("crab"), status=303)


class Resume(Drain):
    drained = False


_HERE = Path(__file__).parent
_OURS = "crab/"
_START_OF_A_PAGE = re.compile('<div class="crab"[^>]*data-live[^>]*>')
_TABS = '<ul class="app-nav navbar-nav">'

# Flower's templates have no place for additions, and a copy of them would fall behind.
_EDITS = {
    "base.html": {"</head>": '{% include "crab/head.html" %}</head>'},
    "navbar.html": {_TABS: _TABS + '{% include "crab/tabs.html" %}', ">Tasks</a>": ">Steps</a>"},
    "tasks.html": {
        "Tasks · Flower": "Steps · Flower",
        "Task history": "Steps that Flower has seen",
        "{{ label }}": "{{ {'name': 'Action', 'args': 'Task'}.get(name, label) }}",
    },
    "task.html": {">Task details<": ">Step<"},
    "workers.html": {
        '"metric-label">Active tasks': '"metric-label">Steps running',
        '"metric-label">Succeeded': '"metric-label">Steps done',
        '"metric-label">Failed': '"metric-label">Steps failed',
    },
}


class _Templates(BaseLoader):
    def resolve_path(self, name: str, parent_path: str | None = None) -> str:
        return name

    def _create_template(self, name: str) -> Template:
        folder = (
            _HERE / "templates" if name.startswith(_OURS) else Path(flower.urls.settings["template_path"])
        )
        text = (folder / name.removeprefix(_OURS)).read_text(encoding="utf-8")
        for old, new in _EDITS.get(name, {}).items():
            text = text.replace(old, new)
        text = _START_OF_A_PAGE.sub(r'\g<0>{% include "crab/old.html" %}', text)
        return Template(text, name=name, loader=self)


def mount(settings: Settings) -> None:
    # The pages are a client, like the command line: the workers' settings decide on the chains.
    pages = {"services": Services(settings), "threads": ThreadPoolExecutor(4)}
    # These get their own threads, so that a schedd or an artifact store that hangs blocks no page.
    logs, ledgers, live = (pages | {"threads": ThreadPoolExecutor(count)} for count in (2, 2, 4))
    static = _HERE / "static"
    flower.urls.handlers[:0] = [
        url(r"/", Home),
        url(r"/crab/login", LogIn),
        url(r"/crab", OverviewPage, pages, "crab"),
        url(r"/crab/tasks", ListPage, pages, "crab-tasks"),
        url(r"/crab/task/([^/]+)", TaskPage, pages, "crab-task"),
        url(r"/crab/task/([^/]+)/log", TaskLog, pages, "crab-log"),
        url(r"/crab/task/([^/]+)/log/([^/]+)/([^/]+)", JobLog, logs, "crab-job-log"),
        url(r"/crab/task/([^/]+)/ledger", ReadApart, ledgers, "crab-ledger"),
        url(r"/crab/task/([^/]+)/job/([^/]+)", JobPage, pages, "crab-job"),
        url(r"/crab/task/([^/]+)/job/([^/]+)/read", ReadApart, live, "crab-job-read"),
        url(r"/crab/task/([^/]+)/job/([^/]+)/log", RunningLog, live, "crab-running-log"),
        url(r"/crab/task/([^/]+)/kill", Kill, pages, "crab-kill"),
        url(r"/crab/task/([^/]+)/resubmit", Resubmit, pages, "crab-resubmit"),
        url(r"/crab/campaign/([^/]+)/([^/]+)", CampaignPage, pages, "crab-campaign"),
        url(r"/crab/campaign/([^/]+)/([^/]+)/kill", KillCampaign, pages, "crab-campaign-kill"),
        url(r"/crab/campaign/([^/]+)/([^/]+)/resubmit", ResubmitCampaign, pages, "crab-campaign-resubmit"),
        url(r"/crab/schedd/([^/]+)/drain", Drain, pages, "crab-drain"),
        url(r"/crab/schedd/([^/]+)/resume", Resume, pages, "crab-resume"),
        url(r"/crab/static/(.*)", StaticFileHandler, {"path": str(static)}, "crab-static"),
    ]
    versions = {path.name: StaticFileHandler.get_content_version(str(path))[:12] for path in static.iterdir()}
    flower.urls.settings["template_loader"] = _Templates(namespace={"crab_versions": versions})
    Metrics.get = authenticated(Metrics.get)
    flower.views.hmac = SimpleNamespace(compare_digest=_is_same_login)


def _is_same_login(stored: str, given: str) -> bool:
    """Flower compares text, which fails with an exception on any letter beyond ASCII."""
    one, other = (
        unicodedata.normalize("NFC", text).encode(errors="surrogatepass") for text in (stored, given)
    )
    return hmac.compare_digest(one, other)


def ask_every_sentinel(watched: SentinelUrl) -> None:
    from flower.utils.broker import RedisSentinel

    def master(*_: Any) -> Any:
        once = {"retry": Retry(NoBackoff(), 0), "socket_timeout": TIMEOUT_S}
        sentinels: Any = Sentinel(watched.sentinels, sentinel_kwargs=once | watched.sentinel_options)
        return sentinels.master_for(watched.master_name, **once, **watched.server_options)

    RedisSentinel._get_redis_client = master
