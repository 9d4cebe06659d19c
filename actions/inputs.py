"""DataDiscovery and SandboxFetcher: get what a task's jobs need as input.

The first finds the input files and their sites. The second copies the user's sandbox from the front end.
"""

import tempfile
from pathlib import Path

from worker.api import (
    DATA_CATALOGS,
    DATASET,
    INPUT,
    Action,
    Context,
    Done,
    Fail,
    Settings,
    TaskRequest,
    replace,
)
from worker.contracts.plugins import catalog_name
from worker.contracts.registry import FRONTENDS
from worker.engine.usable_input import usable_input
from worker.store.sandbox import SANDBOX, check_sandbox


class DataDiscovery(Action):
    offline = True
    makes = (INPUT,)

    def applies(self, request: TaskRequest, settings: Settings) -> bool:
        return request.payload.job_type != "PrivateMC" and catalog_name(request, settings) is not None

    def run(self, context: Context) -> Done:
        name = catalog_name(context.request, context.settings)
        assert name
        catalog = context.services.plugin(DATA_CATALOGS, name)
        found = usable_input(context, catalog.provide(context))
        warnings = list(found.warnings)
        if not context.services.offline:
            warnings += catalog.keep(context, found.dataset)
        # Keep a file without sites only if the task selects it. The ledger then names it as missing.
        files = [file for file in found.dataset.files if file.sites != () or file.lfn in found.unusable]
        return Done(
            f"Found {len(files)} input file(s).",
            warnings=warnings,
            artifacts={DATASET: context.artifacts.save(replace(found.dataset, files=files))},
        )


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
