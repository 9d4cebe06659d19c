"""SandboxFetcher: copies the user's sandbox from the front end, and checks it against the limits."""

import tempfile
from pathlib import Path

from worker.api import Action, Context, Done, Fail, Settings, TaskRequest
from worker.contracts.registry import FRONTENDS
from worker.store.sandbox import SANDBOX
from worker.store.sandbox_size import check_sandbox


class SandboxFetcher(Action):
    makes = ()

    def applies(self, request: TaskRequest, settings: Settings) -> bool:
        return request.remote_sandbox is not None

    def run(self, context: Context) -> Done:
        request = context.request
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "sandbox.tar.gz")
            if not context.services.plugin(FRONTENDS, request.origin).fetch_sandbox(context, path):
                raise Fail(f"The front end {request.origin} has no place to fetch the task's sandbox from.")
            check_sandbox(path, context.settings.limits)
            stored = context.artifacts.put_file(path)
            return Done(f"Fetched a sandbox of {path.stat().st_size} bytes.", artifacts={SANDBOX: stored})
