"""Adds our routes and templates to the Flower of this process, before it starts."""

import hmac
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import flower.urls
import flower.views
from flower.views.monitor import Metrics
from tornado.template import BaseLoader, Template
from tornado.web import StaticFileHandler, authenticated, url

from worker.monitoring.pages import handlers
from worker.services import Services
from worker.settings import Settings

_HERE = Path(__file__).parent
_OURS = "crab/"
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
        return Template(text, name=name, loader=self)


def mount(settings: Settings) -> None:
    # The pages are a client, like the command line: the workers' settings decide on the chains.
    pages = {"services": Services(settings), "threads": ThreadPoolExecutor(4)}
    # Logs get their own threads, so that an artifact store that hangs blocks no other page.
    logs = pages | {"threads": ThreadPoolExecutor(2)}
    static = _HERE / "static"
    flower.urls.handlers[:0] = [
        url(r"/", handlers.Home),
        url(r"/crab", handlers.OverviewPage, pages, "crab"),
        url(r"/crab/tasks", handlers.ListPage, pages, "crab-tasks"),
        url(r"/crab/task/([^/]+)", handlers.TaskPage, pages, "crab-task"),
        url(r"/crab/task/([^/]+)/log", handlers.TaskLog, pages, "crab-log"),
        url(r"/crab/task/([^/]+)/log/([^/]+)/([^/]+)", handlers.JobLog, logs, "crab-job-log"),
        url(r"/crab/task/([^/]+)/kill", handlers.Kill, pages, "crab-kill"),
        url(r"/crab/task/([^/]+)/resubmit", handlers.Resubmit, pages, "crab-resubmit"),
        url(r"/crab/schedd/([^/]+)/drain", handlers.Drain, pages, "crab-drain"),
        url(r"/crab/schedd/([^/]+)/resume", handlers.Resume, pages, "crab-resume"),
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
