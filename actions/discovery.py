"""DataDiscovery: finds a task's input files, and where they are."""

from worker.contracts.actions import Action, Context, Done
from worker.contracts.data import catalog_name
from worker.contracts.registry import DATA_CATALOGS
from worker.errors import Refuse
from worker.model.base import replace
from worker.model.dataset import DATASET, Dataset, some_of
from worker.model.request import TaskRequest
from worker.settings import Settings


class DataDiscovery(Action):
    offline = True

    def applies(self, request: TaskRequest, settings: Settings) -> bool:
        return request.payload.job_type != "PrivateMC" and catalog_name(request, settings) is not None

    def run(self, context: Context) -> Done:
        data = context.request.data
        name = catalog_name(context.request, context.settings)
        assert name
        found = context.services.plugin(DATA_CATALOGS, name).discover(data, context.artifacts)
        dataset, warnings = _with_skipped_blocks(found.dataset), list(found.warnings)
        skipped = dataset.skipped_blocks
        if all(file.sites == () for file in dataset.files):
            why = f"no site holds {some_of(skipped)}" if skipped else "it has no files"
            raise Refuse(f"The input gives no jobs: {why}.", "no_jobs")
        if skipped:
            warnings.append(f"Skipped what no site holds, in {len(skipped)} block(s): {some_of(skipped)}.")
        if data.ignore_locality:
            files = [replace(file, sites=None) if file.sites else file for file in dataset.files]
            dataset = replace(dataset, files=files)
        return Done(
            f"Found {len(dataset.files)} input file(s).",
            warnings=warnings,
            artifacts={DATASET: context.artifacts.save(dataset)},
        )


def _with_skipped_blocks(dataset: Dataset) -> Dataset:
    nowhere = {file.block or file.lfn for file in dataset.files if file.sites == ()}
    return replace(dataset, skipped_blocks=tuple(sorted(nowhere.union(dataset.skipped_blocks))))
