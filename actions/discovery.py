"""DataDiscovery: finds a task's input files, and where jobs may read them."""

from worker.api import (
    DATA_CATALOGS,
    DATASET,
    INPUT,
    Action,
    Context,
    DataFile,
    Done,
    Refuse,
    Settings,
    TaskRequest,
    replace,
    some_of,
)
from worker.contracts.data import catalog_name
from worker.sites.placement import SiteRules

_REASONS_SHOWN = 5


class DataDiscovery(Action):
    offline = True
    makes = (INPUT,)

    def applies(self, request: TaskRequest, settings: Settings) -> bool:
        return request.payload.job_type != "PrivateMC" and catalog_name(request, settings) is not None

    def run(self, context: Context) -> Done:
        name = catalog_name(context.request, context.settings)
        assert name
        rules = SiteRules(context.services, context.request)
        catalog = context.services.plugin(DATA_CATALOGS, name)
        found = catalog.provide(context)
        files, warnings = found.dataset.files, list(found.warnings)
        if closed := _closed_places(rules, files):
            stranded = [file for file in files if file.sites in closed]
            blocks = {file.block or file.lfn for file in stranded}
            reasons = sorted(set().union(*closed.values()))
            why = "; ".join(reasons[:_REASONS_SHOWN] + ["..."] * (len(reasons) > _REASONS_SHOWN))
            what = f"{len(blocks)} block(s) that can run nowhere ({why}): {some_of(blocks)}."
            if len(stranded) == len(files):
                raise Refuse(" ".join([f"The task has no jobs: its input is {what}", *warnings]), "no_jobs")
            warnings.append(f"Skipped {what}")
            # They stay in the dataset, so that the report lists their lumis as missing.
            files = [replace(file, sites=()) if file.sites in closed else file for file in files]
        if not files:
            raise Refuse("The task has no jobs: its input has no files.", "no_jobs")
        dataset = replace(found.dataset, files=files)
        if not context.services.offline:
            warnings += catalog.keep(context, dataset)
        return Done(
            f"Found {len(files)} input file(s).",
            warnings=warnings,
            artifacts={DATASET: context.artifacts.save(dataset)},
        )


def _closed_places(rules: SiteRules, files: list[DataFile]) -> dict[tuple[str, ...], set[str]]:
    """Return each of the files' lists of sites in which a job could use none, with the reasons."""
    closed = {}
    for sites in {file.sites for file in files if file.sites is not None}:
        if not sites:
            closed[sites] = {"no site has a complete copy"}
        elif (choice := rules.choose(sites)).sites == () and choice.data is not None:
            closed[sites] = {f"{site}: {choice.objections(site)[0].text}" for site in sites}
    return closed
