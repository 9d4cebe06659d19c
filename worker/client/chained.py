"""Submitting chained tasks: finds the task that Data.inputTask names, and adds the task for [Merge]."""

import posixpath
import re
import shlex
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from worker import clock
from worker.client import names
from worker.client.view import TaskView, never_started
from worker.contracts.services import NameTaken
from worker.engine.cleanup import storing
from worker.errors import Refuse, quoted
from worker.model.base import replace
from worker.model.chain import can_be_merged
from worker.model.dataset import some_of
from worker.model.jobs import Resources
from worker.model.outputs import merge_folder, output_kinds
from worker.model.record import Record
from worker.model.request import DataRequest, Payload, TaskRequest, merge_name
from worker.model.run_time import slot_minutes
from worker.model.states import Status
from worker.results.output_folder import claim
from worker.services import Services
from worker.store.chains import merge_of
from worker.store.ledger import ledger_of
from worker.store.recoveries import first_task, with_recoveries
from worker.store.sandbox import sandbox_of


def with_input_task(services: Services, request: TaskRequest) -> TaskRequest:
    """Give Data.inputTask the whole name of its task, or raise Refuse. A recovery means its first task."""
    if not (typed := request.data.input_task):
        return request
    store, user = services.store, request.user.name
    try:
        found = names.one_task(names.find(store, typed, user))
        # A part of a name could bind the task to another input than its author meant, and nobody would see.
        if typed not in (found, names.request_name(found)) and not found.endswith(f"_{_project(typed)}"):
            raise Refuse(f"No task has the requestName {quoted(typed)}. Is {found} meant?", "unknown_task")
        name = first_task(store, store.require(found))
    except Refuse as refusal:
        own = f"Only tasks of {user} can be named."
        raise Refuse(f"Data.inputTask: {refusal}\n{own}", refusal.code) from None
    # A sample is left to be refused by a worker, so that the campaign's other samples are submitted.
    if (record := store.require(name)).status is Status.SUBMITREFUSED and not request.label:
        raise Refuse(f"Data.inputTask: {name} was refused, and has no outputs: {record.failure}")
    check_outputs(store.request(name), request.data.input_outputs)
    return replace(request, data=replace(request.data, input_task=name))


def _project(typed: str) -> str:
    """Return the name of the CRAB project folder that `typed` stands for."""
    return "crab_" + Path(typed).name.removeprefix("crab_")


def check_outputs(source: TaskRequest, wanted: tuple[str, ...]) -> None:
    """A script that got two kinds of file unasked might count each event twice."""
    if any(job.command for job in source.jobs):  # its outputs are known only afterwards
        kinds = [name for job in source.jobs if job.command for name in job.command.outputs]
        wanted = ("*",) * bool(wanted or len({*kinds}) == 1)
    else:
        kinds = [
            *map(posixpath.normpath, source.payload.all_outputs if source.output.transfer_outputs else ())
        ]
    if not kinds:
        raise Refuse(f"Data.inputTask: {source.name} keeps no outputs.")
    has = f"{source.name} has the output(s) {some_of({*kinds})}"
    if not wanted and len({*kinds}) > 1:
        raise Refuse(f'{has}. Name those to read in Data.inputTaskOutputs, or all of them by ["*"].')
    for pattern in wanted:
        if not any(kind == pattern or fnmatchcase(kind, pattern) for kind in kinds):
            raise Refuse(f"Data.inputTaskOutputs names {quoted(pattern)}, but {has}.")


def merge_request(first: TaskRequest) -> TaskRequest | None:
    """Return the task that merges this one's outputs. It has the same sites and environment."""
    if not (merge := first.merge):
        return None
    payload, output = first.payload, first.output
    tag = output.publish_name and re.sub("(-[0-9a-f]{32})?$", r"_merge\1", output.publish_name, count=1)
    return replace(
        first,
        name=merge_name(first.name),
        payload=Payload(
            merge=merge,
            output_files=payload.output_files,
            edm_output_files=payload.edm_output_files,
            tfile_output_files=payload.tfile_output_files,
            release=payload.release,
            scram_arch=payload.scram_arch,
            min_microarch=payload.min_microarch,
            container_image=payload.container_image,
        ),
        resources=replace(
            first.resources,
            cores=1,
            memory_mb=min(first.resources.memory_mb, Resources().memory_mb),
            runtime_min=slot_minutes(first.resources.runtime_min, first.resources.per_slot),
            per_slot=1,
        ),
        data=DataRequest(splitting="Merge", input_task=first.name),
        output=replace(
            output, folder=output.folder and merge_folder(output.folder), publish_name=tag, publish=False
        ),
        merge=None,
        label=first.label and replace(first.label, claim=""),
        shared_disk=first.shared_disk and replace(first.shared_disk, input_roots=(), named=()),
        warnings=(),
    )


def with_merge_command(request: TaskRequest, command: str | Iterable[str]) -> TaskRequest:
    """Give a merge's recovery another program, for all its outputs."""
    if not (merge := request.payload.merge):
        raise Refuse("--mergecommand is for a merge that has failed, of a task that lacks nothing.")
    try:
        words = tuple(shlex.split(command) if isinstance(command, str) else command)
    except ValueError as error:
        raise Refuse(f"--mergecommand cannot be split into words: {error}.") from None
    merge.check_command(words, "--mergecommand")
    merge = replace(merge, commands=dict.fromkeys(output_kinds(request.payload), words))
    return replace(request, payload=replace(request.payload, merge=merge))


def ensure_merge(services: Services, record: Record) -> None:
    """Submit a task's merge, unless it has none or that is there already."""
    if not record.merged_as or services.store.exists(record.merged_as):
        return
    request = merge_request(first := services.store.request(record.name))
    assert request
    claim(services, request)
    with suppress(NameTaken), storing(services, request.name), tempfile.TemporaryDirectory() as folder:
        if sandbox := sandbox_of(first, record):
            services.artifacts.of(record.name).get_file(sandbox, copy := Path(folder, "sandbox"))
            services.artifacts.of(request.name).put_file(copy)
        services.commands.submit(replace(request, sandbox=sandbox))


def revive_merge(services: Services, record: Record) -> bool:
    """Start the merge of a task that goes on, if it is missing or ended before it had jobs. Say if it was."""
    first = with_recoveries(services.store, record)[0]
    merge = merge_of(services.store, first)
    if first.merged_as and not merge:
        ensure_merge(services, first)
    elif merge and never_started(merge):
        claim(services, services.store.request(merge.name), is_new=False)
        # It may have waited for all its life, and a recovery can come later still.
        now = clock.now()
        services.commands.restart(
            merge.name, lambda r: replace(r, created=now, expires=now + r.expires - r.created)
        )
    else:
        return False
    return True


def lacks_nothing(view: TaskView) -> bool:
    return bool(view.ledger and can_be_merged(view.ledger))


def to_mend(services: Services, view: TaskView) -> str:
    """Return the task that `resubmit` and `recover` act on: if this one lacks nothing, its merge."""
    if not (view.record.merged_as and view.merges and lacks_nothing(view)):
        return view.record.name
    ledger = ledger_of(services, view.merges[0].name)
    return next((task for task in ledger.tasks if ledger.owed(task)), ledger.tasks[-1]).record.name
