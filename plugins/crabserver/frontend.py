"""The front end for tasks that come from crabserver."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plugins.crabserver import checks
from plugins.crabserver.clients import (
    CacheOutage,
    Outage,
    Rejected,
    UnclearServerError,
    clients_of,
    copy_sandbox,
)
from plugins.crabserver.fields import read_heading
from plugins.crabserver.file_rows import check_split
from plugins.crabserver.intake import Pushed, take
from plugins.crabserver.poll import claim_work
from plugins.crabserver.runtime_files import upload_runtime_files
from plugins.crabserver.settings import CrabserverSettings
from plugins.crabserver.store import cursor_of, with_cursor
from plugins.crabserver.web_folder import folder_url, web_file
from worker.api import (
    Context,
    Done,
    Fail,
    Finding,
    FrontEnd,
    Plan,
    Record,
    Retry,
    Value,
    Verdict,
    Wait,
    WebFile,
    WebPlace,
    clock,
    input_of,
)


class Crabserver(FrontEnd):
    remedy = (
        "Check crabserver.url, that tls.ca has the server's authority, "
        "and that crabserver knows tls.certificate as an operator's. "
        "The authority of its S3 cache may be in tls.ca or among the system's."
    )

    def receive(self, record: dict[str, Any], request_id: str | None) -> str:
        name = read_heading(record).tm_taskname
        if not self.settings.of(CrabserverSettings).url:
            return f"{name}: {take(self.services, record, Pushed(request_id)) or 'a repeat'}"
        # crabserver's row counts, not the pushed record. So the push only starts a poll at once.
        try:
            return f"{name}: {claim_work(self.services).get(name, 'nothing to claim')}"
        except (Retry, Rejected) as error:
            return f"{name}: left to the next poll. {error}"

    def fetch_sandbox(self, context: Context, path: Path) -> bool:
        settings = self.settings.of(CrabserverSettings)
        user, name = context.request.user.name, str(context.request.remote_sandbox)
        if settings.url:
            with self._waiting_during_outages(context.record):
                clients_of(self.services).cache.fetch_sandbox(user, name, path)
        elif settings.cache_url:
            copy_sandbox(settings.cache_url, user, name, path, self.settings.limits.max_sandbox_mb)
        else:
            raise Fail(
                "The task's sandbox cannot be fetched, because this TaskWorker's settings have neither "
                "crabserver.url nor crabserver.cache_url."
            )
        return True

    def publish_round(self, context: Context) -> Done:
        has_new_jobs = all(
            old.plan != context.round.plan for old in context.record.rounds[: context.round.number]
        )
        if not (self.settings.of(CrabserverSettings).url and has_new_jobs):
            return Done("Nothing to upload.")
        if cursor_of(context.record).lists_files:
            jobs = context.artifacts.load(context.round.plan, Plan).jobs
            check_split(context.request, input_of(context.record, context.request, context.artifacts), jobs)
        try:
            with self._waiting_during_outages(context.record):
                upload_runtime_files(self.services, context.record, context.artifacts)
        except (UnclearServerError, Rejected) as error:
            if context.request.dry_run and not context.record.proceeded:
                raise
            # Only the client reads these files; the jobs do without them.
            return Done(
                "Could not upload the runtime files.",
                warnings=[
                    f"`crab report`, `recover` and `preparelocal` will not work for this task: {error}"
                ],
            )
        return Done("Uploaded the runtime files.", change=lambda record: with_cursor(record, uploaded=True))

    def empties_outbox(self) -> bool:
        return bool(self.settings.of(CrabserverSettings).url)

    def ads(self, record: Record) -> Mapping[str, Value]:
        host, _, instance = (
            (self.settings.of(CrabserverSettings).url or "").partition("://")[2].partition("/crabserver/")
        )
        return {"CRAB_RestHost": host, "CRAB_DbInstance": instance.strip("/")} if host else {}

    def others_wait_for(self, rule: str) -> bool:
        if not self.settings.of(CrabserverSettings).url:
            return False
        rest = clients_of(self.services).rest
        rows = (rest.row(name) for [name] in rest.get("task", subresource="taskbyddmreqid", ddmreqid=rule))
        return any(
            row.status == "TAPERECALL" and row.columns["tw_name"] != self.settings.name for row in rows
        )

    def web_folder(self, record: Record) -> str | None:
        web_url = self.settings.of(CrabserverSettings).web_url
        return folder_url(web_url, record) if web_url else None

    def web_place(self) -> WebPlace:
        own = self.settings.of(CrabserverSettings)
        return WebPlace(
            own.web_address,
            own.web_port,
            own.web_certificate,
            own.web_key,
            own.web_secret_file,
            own.web_readers,
        )

    def web_file(self, path: str) -> WebFile | None:
        return web_file(self.services, path)

    def check(self) -> str:
        if not self.settings.of(CrabserverSettings).url:
            return "not configured"
        [welcome] = clients_of(self.services).rest.get("info")
        clients_of(self.services).cache.check()
        return f"version {welcome.get('version')} answers at {self.settings.of(CrabserverSettings).url}"

    def findings(self) -> Iterator[Finding]:
        if not self.settings.of(CrabserverSettings).url:
            yield Finding("crabserver", Verdict.SKIPPED, "crabserver.url is not set.")
            return
        [connection] = super().findings()
        yield connection
        if connection.verdict is Verdict.OK:
            yield from checks.findings(self.services)

    @contextmanager
    def _waiting_during_outages(self, record: Record) -> Iterator[None]:
        """Turn an outage into Wait, which uses up no retry, until the task expires."""
        try:
            yield
        except Outage as error:
            if clock.now() > record.expires:
                raise
            code = CacheOutage.WAIT_CODE if isinstance(error, CacheOutage) else ""
            seconds = self.settings.of(CrabserverSettings).report_retry_s
            raise Wait(str(error), seconds=seconds, code=code) from None
