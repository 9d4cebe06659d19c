"""What every page shares: Flower's login, threads for blocking calls, and error pages."""

import asyncio
import hashlib
import secrets
from base64 import b64decode
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar, cast
from urllib.parse import urlencode

import msgspec
from flower.views import BaseHandler
from kombu.exceptions import OperationalError
from redis import RedisError
from tornado.web import HTTPError, RequestHandler, authenticated

from worker.contracts.storage import UnknownTask, Unreadable
from worker.errors import Refuse, Retry, TaskWorkerError, quoted
from worker.health import Level, health
from worker.monitoring.pages import wording
from worker.services import Services

T = TypeVar("T")

MAX_PRESSES = 1000
_presses: dict[tuple[str, object], "asyncio.Future[Any]"] = {}
"""What the latest presses of buttons have done, by the press and the function that it called."""

_POLICY = (
    "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


class Trouble(HTTPError):
    """Ends a request with an error page."""

    def __init__(self, status: int, heading: str, text: object) -> None:
        super().__init__(status)
        self.heading, self.text = heading, str(text)


class Page(BaseHandler):  # type: ignore[misc]
    standstill: str | None = None
    """Why no task moves, for the notice on each page. Empty if they do, and None until that is known."""

    def initialize(self, services: Services, threads: Executor) -> None:
        self.services = services
        self._threads = threads

    def set_default_headers(self) -> None:
        super().set_default_headers()
        self.set_header("Content-Security-Policy", _POLICY)
        self.set_header("Cache-Control", "no-store")

    @authenticated
    def prepare(self) -> None:
        """No method of any page runs before Flower has checked the login."""

    @property
    def may_change(self) -> bool:
        return not self.application.options.read_only

    @property
    def operator(self) -> str:
        """The name in the login that Flower has accepted."""
        if isinstance(self.current_user, str):
            return self.current_user
        return b64decode(self.request.headers["Authorization"].split()[1]).decode().partition(":")[0]

    async def from_store(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function(services, *arguments)` in a thread."""

        def call() -> T:
            if self.standstill is None:
                problem = health(self.services, quick=True).worst(Level.NO_MOVE)
                self.standstill = problem.text if problem else ""
            return function(self.services, *arguments)

        try:
            return await asyncio.wrap_future(self._threads.submit(call))
        except (RedisError, OperationalError) as error:
            raise Trouble(503, "Redis cannot be used", error) from None
        except UnknownTask as error:
            why = error.deletion or "It may have expired, or its name be mistyped."
            raise Trouble(404, "No such task", why) from None
        except (Unreadable, msgspec.DecodeError) as error:
            raise Trouble(422, "This cannot be read", error) from None
        except Refuse as error:
            if error.code == "unknown_task":
                raise Trouble(404, "No such campaign", error) from None
            raise Trouble(409, "Refused", error) from None
        except TaskWorkerError as error:
            raise Trouble(503 if isinstance(error, Retry) else 422, "This cannot be done", error) from None

    def xsrf_form_html(self) -> str:
        """Each showing of a form has a name of its own, so that a repeated request can be told."""
        return f'{super().xsrf_form_html()}<input type="hidden" name="press" value="{secrets.token_hex(8)}">'

    def outcome_of(self, press: str, function: object) -> Any:
        """Return what a function gave for a press, or None if that is no longer known."""
        outcome = _presses.get((press, function))
        return outcome.result() if outcome and outcome.done() and not outcome.exception() else None

    def number(self, field: str, label: str) -> int | None:
        text = self.get_argument(field, "", escape=False)
        if text and not (text.isascii() and text.isdigit() and len(text) < 10):
            raise Trouble(400, "Refused", f"{label} must be a whole number, not {quoted(text, 100)}.")
        return int(text) if text else None

    def address(self, route: str, *parts: object, **query: object) -> str:
        given = urlencode({key: value for key, value in query.items() if value}, doseq=True)
        return f"{self.reverse_url(route, *parts)}{given and '?'}{given}"

    def show(self, template: str, **values: Any) -> None:
        self.render(f"crab/{template}.html", w=wording, address=self.address, **values)

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs.get("exc_info", (None, None))[1]
        if isinstance(error, Trouble):
            self.show("trouble", trouble=error)
        else:
            super().write_error(status_code, **kwargs)


class Control(Page):
    """A request that changes something."""

    @property
    def press(self) -> str:
        """The same for a request and its repeats. A script that sends no `press` never repeats."""
        sent = self.request.path.encode() + self.request.body
        return hashlib.sha256(sent).hexdigest()[:20] if "press" in self.request.body_arguments else ""

    async def from_store(self, function: Callable[..., T], *arguments: Any) -> T:
        """A repeat gets the answer of the first request. Only one that has failed is carried out again."""
        if not self.press:
            return await super().from_store(function, *arguments)
        outcome = _presses.get(key := (self.press, function))
        if not outcome or (outcome.done() and outcome.exception()):
            outcome = _presses[key] = asyncio.ensure_future(super().from_store(function, *arguments))
        if len(_presses) > MAX_PRESSES:
            del _presses[next(iter(_presses))]
        return cast(T, await outcome)

    def check_xsrf_cookie(self) -> None:
        if not self.may_change:
            raise Trouble(403, "Refused", "This Flower is read-only, so it changes nothing.")
        self.prepare()
        try:
            # Flower's check of the origin also stops another port of this host, which shares our cookies.
            super().check_xsrf_cookie()
            # With basic auth Flower asks for no token, and accepts a browser that sends no Origin.
            RequestHandler.check_xsrf_cookie(self)
        except HTTPError:
            text = "The request did not come from this Flower's own page. Reload that, and try again."
            raise Trouble(403, "Refused", text) from None
