"""DataDiscovery: finds a task's input files, and where jobs may read them."""

from worker.api import DATA_CATALOGS, DATASET, INPUT, Action, Context, Done, Settings, TaskRequest, replace
from worker.contracts.data import catalog_name
from worker.engine.usable_input import usable_input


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
