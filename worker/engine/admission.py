"""Checks a request against the limits and the rules of splitting, however it was submitted."""

import math
import re
from fnmatch import fnmatchcase

from worker.errors import Mistakes, Refuse, quoted
from worker.model.base import replace
from worker.model.jobs import QueueNeeds, Resources
from worker.model.request import LOCAL, TASK_NAME, TaskRequest
from worker.model.run_time import MOST_PER_SLOT, jobs_that_fit, share_of
from worker.model.states import Command
from worker.settings import Settings
from worker.settings.core import LimitSettings
from worker.settings.published import are_unknown, is_undecided

_MEMORY = "The memory (maxMemoryMB)"
_IMAGE = re.compile(r"(/|docker://)[\w./:@+-]{1,1000}", re.ASCII)
_RUNTIME = "The run time (maxJobRuntimeMin)"


def check_access(user: str, command: Command, settings: Settings) -> None:
    if is_undecided(settings):
        return
    access = settings.access
    if command in access.disabled_commands:
        raise Refuse(f"{command} is switched off at present. Contact {settings.contact}.", "disabled")
    if command is Command.KILL:
        return
    if any(fnmatchcase(user, pattern) for pattern in access.banned_users):
        raise Refuse(f"The user {user} is banned from this service. Contact {settings.contact}.", "banned")
    if not any(fnmatchcase(user, pattern) for pattern in access.users):
        raise Refuse(
            f"The user {user} is not among those who may submit. Contact {settings.contact}.", "banned"
        )


def memory_cap(cores: int, limits: LimitSettings, *, resubmit: bool) -> int:
    return max(
        limits.max_resubmit_memory_mb if resubmit else limits.max_memory_mb, limits.memory_per_core_mb * cores
    )


def disk_cap(settings: Settings) -> int:
    return settings.jobs.max_disk_kb // 1024


def check_disk(disk_mb: int | None, settings: Settings) -> None:
    if disk_mb is not None and not is_undecided(settings) and not 1 <= disk_mb <= disk_cap(settings):
        raise Refuse(f"The disk space (maxDiskMB) is {disk_mb}; it must be from 1 to {disk_cap(settings)}.")


def limited(asked: Resources, limits: LimitSettings, *, resubmit: bool) -> tuple[Resources, list[str]]:
    """Return resources within the limits, with warnings, or raise Refuse."""
    if are_unknown(limits):
        return asked, []
    mistakes = Mistakes()
    if not 1 <= asked.cores <= limits.max_cores:
        mistakes.add(
            f"The number of cores (numCores) is {asked.cores}; it must be from 1 to {limits.max_cores}."
        )
    for field, value in ((_MEMORY, asked.memory_mb), (_RUNTIME, asked.runtime_min)):
        if value < 1:
            mistakes.add(f"{field} is {value}; it must be at least 1.")
    if not 1 <= asked.per_slot <= MOST_PER_SLOT:
        mistakes.add(f"jobsPerSlot is {asked.per_slot}; it must be from 1 to {MOST_PER_SLOT}.")
    if not -(2**31) < asked.priority < 2**31:
        mistakes.add(f"priority is {asked.priority}; it must lie within ±{2**31 - 1}.")
    cap = memory_cap(asked.cores, limits, resubmit=resubmit)
    if asked.memory_mb > cap:
        mistakes.add(
            f"{_MEMORY} is {asked.memory_mb}, above the limit of {cap} MB for {asked.cores} core(s)"
            + (" on a resubmit." if resubmit else f". Each core allows {limits.memory_per_core_mb} MB.")
        )
    mistakes.refuse()
    warnings = []
    if asked.cores == 1 and asked.memory_mb > limits.memory_per_core_mb:
        warnings.append(
            f"Jobs ask for {asked.memory_mb} MB on one core. Only {limits.memory_per_core_mb} MB are sure "
            "to be on offer, so they may wait long for a slot."
        )
    if asked.runtime_min > limits.max_runtime_min:
        warnings.append(
            f"{_RUNTIME} was lowered from {asked.runtime_min} to the limit of {limits.max_runtime_min}."
        )
        asked = replace(asked, runtime_min=limits.max_runtime_min)
    if asked.per_slot > (fitting := jobs_that_fit(asked.runtime_min, limits.max_runtime_min)):
        warnings.append(
            f"jobsPerSlot is {asked.per_slot}, but a slot has at most {limits.max_runtime_min} min, which is "
            f"enough for {fitting} job(s) of {asked.runtime_min} min. With a maxJobRuntimeMin of "
            f"{share_of(limits.max_runtime_min, asked.per_slot)}, all would fit."
        )
    return asked, warnings


def admitted(request: TaskRequest, settings: Settings) -> TaskRequest:
    """Return a new task's request as it will be carried out, with its warnings, or raise Refuse."""
    from worker.condor.extra_jdl import apply_to_request  # loads the bindings

    if not TASK_NAME.fullmatch(request.name):
        raise Refuse(
            f"The task name {quoted(request.name)} must be 1 to 232 letters, digits, '-', '_' or ':'."
        )
    if is_undecided(settings):
        return request
    check_access(request.user.name, Command.SUBMIT, settings)
    mistakes = Mistakes()
    with mistakes.noted():
        request = apply_to_request(request, settings, lambda r: limited(r, settings.limits, resubmit=False))
    with mistakes.noted():
        request = _with_allowed_pool(request, settings)
    with mistakes.noted():
        check_disk(request.resources.disk_mb, settings)
    with mistakes.noted():
        request = _with_what_the_pool_offers(request, settings)
    asks = {request.resources, *(job.resources for job in request.jobs if job.resources)}
    with mistakes.noted():
        checked = {asked: limited(asked, settings.limits, resubmit=False) for asked in asks}
    mistakes.refuse()
    warnings = sorted({warning for _, warnings in checked.values() for warning in warnings})
    return replace(
        request,
        resources=checked[request.resources][0],
        jobs=tuple(
            replace(job, resources=job.resources and checked[job.resources][0]) for job in request.jobs
        ),
        warnings=tuple(dict.fromkeys((*request.warnings, *warnings))),
    )


def runtime_for(needs: QueueNeeds, settings: Settings) -> int:
    """Return the minutes that a JDL job's CPU time takes."""
    return math.ceil(needs.cpu_time / 60 / settings.sites.hepspec_per_core)


def with_own_run_times(request: TaskRequest, settings: Settings) -> TaskRequest:
    """Work out each JDL job's run time again, since the client may have assumed another speed per core."""
    jobs = (
        replace(job, resources=replace(job.resources, runtime_min=runtime_for(job.needs, settings)))
        if job.needs and job.resources
        else job
        for job in request.jobs
    )
    return replace(request, jobs=tuple(jobs))


def _with_what_the_pool_offers(request: TaskRequest, settings: Settings) -> TaskRequest:
    """Only a user's own service passes paths of that user's machine on to the nodes."""
    from worker.sites.storage import permitted_root  # `status` imports this module, and must start quickly

    permitted_root(request, settings)
    image = request.payload.container_image
    if image and not _IMAGE.fullmatch(image):
        raise Refuse(
            f"JobType.containerImage {quoted(image)} must begin with / or docker://, and hold only letters, "
            "digits and . / : @ + - _"
        )
    if not (settings.is_personal and request.origin == LOCAL):
        if image:
            raise Refuse(
                'JobType.containerImage needs pool = "existing". On the grid, use +SingularityImage.'
            )
        if request.shared_disk:
            raise Refuse(
                'The task was made for pool = "existing", but this is a shared service, whose jobs get '
                "neither your Python environment nor your files. Submit it without that setting."
            )
    if image and settings.uses_local_pool:
        warning = "The jobs run on this machine without a container, so JobType.containerImage has no effect."
        return replace(request, warnings=(*request.warnings, warning))
    return request


def _with_allowed_pool(request: TaskRequest, settings: Settings) -> TaskRequest:
    named = settings.schedds.weights
    if request.schedd and named and request.schedd not in named:
        raise Refuse(
            f"scheddName {quoted(request.schedd)} is not among this site's schedds: {', '.join(named)}."
        )
    return with_allowed_collector(request, settings)


def with_allowed_collector(request: TaskRequest, settings: Settings) -> TaskRequest:
    if not request.collector:
        return request
    # crabserver drops the port numbers. The worker always contacts the address as the settings give it.
    allowed = [
        collector for collector in (settings.collector, *settings.schedds.other_collectors) if collector
    ]
    for collector in allowed:
        spelt = {part.strip().lower() for part in collector.split(",")}
        spelt |= {part.rpartition(":")[0] for part in spelt if ":" in part}
        if {part.strip().lower() for part in request.collector.split(",")} <= spelt:
            return replace(request, collector=collector)
    raise Refuse(
        f"collector {quoted(request.collector)} is not among those allowed: {'; '.join(allowed) or 'none'}."
    )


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
    from worker.contracts.plugins import catalog_name
    from worker.contracts.registry import SPLITTERS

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
        mistakes.add(
            "A PrivateMC task has no input: remove inputDataset, userInputFiles, inputTask and catalog."
        )
    elif job_type != "PrivateMC" and not has_input:
        mistakes.add(
            "An Analysis task (JobType.pluginName) needs input: "
            "set Data.inputDataset, userInputFiles, inputTask or catalog."
        )
    mistakes.refuse()
    return name
