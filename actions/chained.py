"""Data.inputTask: the data catalogue that reads another task's ledger, and what its jobs are sent."""

import posixpath
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from actions.dag import names
from actions.runtime.job.chained import LIST
from worker import clock
from worker.api import (
    MB,
    Artifacts,
    Context,
    DamagedResult,
    DataCatalog,
    DataFile,
    DataRequest,
    Dataset,
    Fail,
    Found,
    Ledger,
    Record,
    Refuse,
    Status,
    Wait,
    dump,
    replace,
    result_files,
)
from worker.engine.outcome import remedy
from worker.model.chain import can_be_read, is_at_rest, outputs_as_input, round_input
from worker.model.dataset import Origin
from worker.model.waiting import INPUT_FAILED
from worker.sites.storage import folder_url
from worker.store.ledger import ledger_of, source_of
from worker.store.recoveries import with_recoveries
from worker.store.results import OUTPUTS

ASK_AGAIN_S = 300
"""A waiting task is woken when its input task changes. This is for a wake-up call that is lost."""


class InputTask(DataCatalog):
    remote = True

    def discover(self, data: DataRequest, artifacts: Artifacts) -> Found:
        raise Refuse(f"The task's jobs are known only when the data of {data.input_task} is whole.")

    def provide(self, context: Context) -> Found:
        if context.services.offline:
            return super().provide(context)
        source = _readable_source(context)
        name = source.tasks[0].record.name
        dataset = outputs_as_input(source, context.request)
        if not dataset.files:
            raise Refuse(f"The task has no jobs: {name} has none of the outputs that it asks for.", "no_jobs")
        return Found(dataset, [] if source.complete else [f"It reads what {name} has. {source.verdict()}"])


def _readable_source(context: Context) -> Ledger:
    """Return the input's ledger, or raise Wait. While the input task runs, only its record is read."""
    services, request = context.services, context.request
    if not (first := source_of(services, request)):
        raise Refuse(f"Data.inputTask: {request.user.name} has no task {request.data.input_task}.")
    tasks = with_recoveries(services.store, first)
    if first.status is Status.SUBMITREFUSED:
        raise Refuse(f"The input task {first.name} was refused: {first.failure}")
    if running := next((task for task in tasks if not task.ended), None):
        if running.step and running.step.wait_code == INPUT_FAILED:
            raise _wait(
                context.record, f"Waiting for {running.name}. That says: {running.note}", INPUT_FAILED
            )
        raise _wait(context.record, f"Waiting for the outputs of {running.name}.")
    source = ledger_of(services, first.name)
    if can_be_read(source, request):
        return source
    if not is_at_rest(source):
        raise _wait(context.record, f"Waiting for the outputs of {first.name}.", seconds=ASK_AGAIN_S / 10)
    last = source.tasks[-1].record
    what_to_type = remedy(source) or f"`taskworker resubmit {last.name}` starts it again." * (not last.rounds)
    why = f"Waiting for the input task {last.name}, which is {last.status}. {source.verdict()} {what_to_type}"
    raise _wait(context.record, why.strip(), INPUT_FAILED)


def _wait(record: Record, why: str, code: str = "input", seconds: float = ASK_AGAIN_S) -> Wait | Fail:
    if clock.now() >= record.expires:
        return Fail(f"The task has reached the end of its life. {why}")
    return Wait(why, seconds=seconds, code=code)


def note_round_input(context: Context) -> None:
    """Store which outputs the round's jobs get. They may be newer than those of the task's earlier rounds."""
    request, most_mb = context.request, context.settings.stageout.max_spooled_mb
    present = {file.lfn: file for file in outputs_as_input(_readable_source(context), request).files}
    given = [present[name] for job in context.round_jobs()[0].jobs for name in job.files if name in present]
    if (size_mb := sum(file.size for file in given if file.origin and file.origin.result) / MB) > most_mb:
        raise Fail(
            f"The outputs of {request.data.input_task} came back through the schedd, and the jobs would be "
            f"sent {size_mb:,.0f} MB of them. The limit is {most_mb:,} MB (stageout.max_spooled_mb). Give "
            "that task a Site.storageSite, which may be a folder."
        )
    dataset = Dataset(files=list({file.lfn: file for file in given}.values()))
    noted = {round_input(context.round.number): context.artifacts.save(dataset)}
    context.task.update(lambda record: replace(record, artifacts={**record.artifacts, **noted}))


def pack_inputs(context: Context, folder: Path) -> None:
    """Write an archive for each job of the round, which lists its input files and holds the returned ones."""
    dataset = context.artifacts.load(context.record.artifacts[round_input(context.round.number)], Dataset)
    files, services = {file.lfn: file for file in dataset.files}, context.services
    request_of = cache(services.store.request)
    url_of = cache(lambda site, above: folder_url(site, above, context.settings.stageout))

    def entry(file: DataFile, origin: Origin) -> dict[str, Any]:
        output, (above, name) = request_of(origin.task).output, posixpath.split(origin.place)
        own = None if origin.result else output.folder
        return {
            **{"lfn": file.lfn, "size": file.size, "adler32": origin.adler32},
            **{"task": origin.task, "job": origin.job, "output": origin.output},
            "folder": own and own.path,
            "path": own and origin.place,
            "url": None if origin.result or own else f"{url_of(output.destination, above)}/{name}",
        }

    folder.mkdir()
    for job in context.round_jobs()[0].jobs:
        given = [
            (files[name], origin) for name in job.files if name in files and (origin := files[name].origin)
        ]
        with zipfile.ZipFile(folder / names.inputs(job.id), "w") as archive:
            archive.writestr(LIST, dump([entry(file, origin) for file, origin in given]))
            for file, origin in given:
                # The job then fails, and says which file is gone or changed.
                with suppress(DamagedResult):
                    for name, chunks in result_files(
                        services.artifacts.of(origin.task), origin.result, OUTPUTS
                    ):
                        if name == origin.place:
                            with archive.open(file.lfn, "w", force_zip64=True) as member:
                                member.writelines(chunks)
