"""The front end that stands behind crabserver."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plugins.crabserver.cache import copy_sandbox
from plugins.crabserver.cursor import with_cursor
from plugins.crabserver.fields import read_heading
from plugins.crabserver.intake import Pushed, take
from plugins.crabserver.link import link_of
from plugins.crabserver.poll import claim_work
from plugins.crabserver.rest import Doubtful, Outage, Rejected
from plugins.crabserver.runtime_files import write_runtime_files
from plugins.crabserver.web_folder import web_file
from worker.contracts.actions import Context, Done
from worker.contracts.frontend import FrontEnd, WebFile
from worker.errors import Retry, Wait
from worker.model.record import Record


class Crabserver(FrontEnd):
    def receive(self, record: dict[str, Any], request_id: str | None) -> str:
        name = read_heading(record).tm_taskname
        if not self.settings.crabserver.url:
            return f"{name}: {take(self.services, record, Pushed(request_id)) or 'a repeat'}"
        # The row is the authority, so the push is only a reason to poll now.
        try:
            return f"{name}: {claim_work(self.services).get(name, 'nothing to claim')}"
        except (Retry, Rejected) as error:
            return f"{name}: left to the next poll. {error}"

    def fetch_sandbox(self, context: Context, path: Path) -> bool:
        settings = self.settings.crabserver
        user, name = context.request.user.name, str(context.request.remote_sandbox)
        if settings.url:
            with self._sitting_out_outages(context.record):
                link_of(self.services).cache.fetch_sandbox(user, name, path)
        elif settings.cache_url:
            copy_sandbox(settings.cache_url, user, name, path, self.settings.limits.max_sandbox_mb)
        return bool(settings.url or settings.cache_url)

    def publish_round(self, context: Context) -> Done:
        has_new_jobs = all(
            old.plan != context.round.plan for old in context.record.rounds[: context.round.number]
        )
        if not (self.settings.crabserver.url and has_new_jobs):
            return Done("Nothing to upload.")
        try:
            with tempfile.TemporaryFile() as archive, self._sitting_out_outages(context.record):
                write_runtime_files(context, archive)
                archive.seek(0)
                link_of(self.services).cache.upload(context.request.name, "runtimefiles", archive)
        except (Doubtful, Rejected) as error:
            if context.request.dry_run and not context.record.proceeded:
                raise
            # Only the client reads these files; the jobs do without them.
            return Done(
                "Could not upload the runtime files.",
                warnings=[f"`crab preparelocal` will not work for this task: {error}"],
            )
        return Done("Uploaded the runtime files.", change=lambda record: with_cursor(record, uploaded=True))

    def web_file(self, path: str) -> WebFile | None:
        return web_file(self.services, path)

    def check(self) -> str:
        if not self.settings.crabserver.url:
            return "not configured"
        [welcome] = link_of(self.services).rest.get("info")
        link_of(self.services).cache.check()
        return f"version {welcome.get('version')} answers at {self.settings.crabserver.url}"

    @contextmanager
    def _sitting_out_outages(self, record: Record) -> Iterator[None]:
        """An outage costs no attempt, for as long as the task lives."""
        try:
            yield
        except Outage as error:
            if time.time() > record.expires:
                raise
            raise Wait(str(error), seconds=self.settings.crabserver.report_retry_s) from None
