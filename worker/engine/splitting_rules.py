"""Checks a request's splitting parameters, before any data is looked up."""

from worker.contracts.data import catalog_name
from worker.contracts.registry import SPLITTERS
from worker.errors import quoted
from worker.mistakes import Mistakes
from worker.model.request import TaskRequest

UNITS = {
    "FileBased": "files_per_job",
    "LumiBased": "lumis_per_job",
    "EventBased": "events_per_job",
    "EventAwareLumiBased": "events_per_job",
    "Automatic": "minutes_per_job",
}
"""What CRAB calls unitsPerJob under each of its algorithms, in a task record and in CRAB_AlgoArgs."""


def chosen_splitter(request: TaskRequest) -> str:
    """Return the name of the request's algorithm, or raise Refuse."""
    data, job_type, mistakes = request.data, request.payload.job_type, Mistakes()
    for key, value in (("unitsPerJob", data.units_per_job), ("eventsPerLumi", data.events_per_lumi)):
        if value is not None and value < 1:
            mistakes.add(f"{key} must be at least 1, not {value}.")
    if not abs(data.total_units) < 2**63:
        mistakes.add(f"Data.totalUnits must be a count, or a fraction below 1, not {data.total_units:g}.")
    known = sorted(SPLITTERS.entries())
    name = next((name for name in known if name.lower() == data.splitting.lower()), "")
    if not name:
        mistakes.add(f"Data.splitting {quoted(data.splitting, 40)} is not one of {', '.join(known)}.")
    elif (algorithm := SPLITTERS.load(name)).job_type != job_type:
        fitting = [other for other in known if SPLITTERS.load(other).job_type == job_type]
        mistakes.add(
            f"Data.splitting {name} is for {algorithm.job_type} tasks; "
            f"with JobType.pluginName {job_type}, use {' or '.join(fitting)}."
        )
    has_input = catalog_name(request) is not None
    if job_type == "PrivateMC" and has_input:
        mistakes.add("A PrivateMC task has no input: remove inputDataset, userInputFiles and catalog.")
    elif job_type != "PrivateMC" and not has_input:
        mistakes.add(
            "An Analysis task (JobType.pluginName) needs input: "
            "set Data.inputDataset, userInputFiles or catalog."
        )
    mistakes.refuse()
    return name
