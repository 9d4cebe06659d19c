"""One task's outputs as another's input: which files they are, and which of them a job has read.

A chained task's ledger is derived from what its input task's ledger says now. So when a job of the input task
runs again, the jobs that read its earlier output stop counting, and nobody has to tell them.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from worker.errors import Refuse, quoted
from worker.model import work as works
from worker.model.base import LumiRanges, replace
from worker.model.dataset import DataFile, Dataset, Origin
from worker.model.job_report import FileKind, OutputFile, ReturnedFile
from worker.model.ledger import Accepted, Evidence, Ledger
from worker.model.lumis import union
from worker.model.outputs import first_file, job_files, name_in_folder, of_recovery
from worker.model.request import TaskRequest

INPUT_FOLDER = "task_inputs"
"""Within a job's folder."""


def round_input(number: int) -> str:
    """Return the key in `record.artifacts` of the Dataset as it was when a round's DAG was built."""
    return f"input.{number}"


def is_at_rest(source: Ledger) -> bool:
    return all(task.record.ended and not task.record.files_on_their_way for task in source.tasks)


def can_be_merged(source: Ledger) -> bool:
    """Whether a task has all the outputs that it can get. Data.partialDataset may have left input out."""
    return is_at_rest(source) and bool(source.accepted) and source.is_sound


def can_be_read(source: Ledger, reader: TaskRequest) -> bool:
    if reader.payload.merge:
        return can_be_merged(source)
    is_enough = reader.data.partial_dataset and source.accepted and not (source.doubled or source.unselected)
    return is_at_rest(source) and bool(source.complete or is_enough)


def outputs_as_input(source: Ledger, reader: TaskRequest) -> Dataset:
    """Return the accepted outputs that `reader` asks for. A file keeps its name when its job runs again.

    Files have lumis only if the reader goes by them. A skim's output may have no event of some lumi, and a
    script that lists the lumis that it has seen would then seem to have left input unread.
    """
    data = reader.data
    by_lumi = data.splits_by_lumi or data.lumi_mask is not None or bool(data.run_ranges)
    folder = f"{'file:' * bool(reader.payload.release)}{INPUT_FOLDER}"
    named, files = {*data.user_files}, []
    for index, task in enumerate(source.tasks):
        for attempt in task.accepted.values():
            inputs, lumis, events = made_from(attempt)
            for name, output, file in _files_of(attempt):
                lfn = f"{folder}/{of_recovery(name, index) if index else name}"
                is_wanted = any(fnmatchcase(output, pattern) for pattern in data.input_outputs or "*")
                if not (is_wanted or output in data.input_outputs) or (named and lfn not in named):
                    continue
                origin = Origin(
                    task=task.record.name,
                    job=attempt.job.id,
                    round=attempt.job.round.number,
                    output=output,
                    place=file.lfn if isinstance(file, OutputFile) else file.name,
                    result=None if isinstance(file, OutputFile) else attempt.attempt.result,
                    adler32=file.adler32,
                    events=file.events if file.events or file.lumis else events,
                    lumis=lumis,
                    inputs=tuple(inputs),
                )
                # Only cmsRun says how many events a file has. A script counts those that it has read.
                held = file.events or 0
                files.append(
                    DataFile(
                        lfn=lfn, size=file.size, events=held, lumis=lumis if by_lumi else {}, origin=origin
                    )
                )
    return Dataset(
        files=files, lumis_known=by_lumi and all(file.lumis for file in files), in_given_order=True
    )


def made_from(attempt: Accepted) -> tuple[list[str], LumiRanges, int | None]:
    """Return the input files, the lumis and the events of an attempt's outputs.

    Those of a merged file are those of its unmerged files together.
    """
    names, known = works.files_of(attempt.read), attempt.task.input.files
    origins = [origin for name in names if name in known and (origin := known[name].origin)]
    said = attempt.report.lumis if attempt.report.lumis != works.PLACEHOLDER else None
    lumis = works.lumis_of(attempt.read) or union(origin.lumis for origin in origins) or said or {}
    if not attempt.task.request.payload.merge:
        return names, lumis, attempt.attempt.events
    counts = [origin.events for origin in origins if origin.events is not None]
    inputs = sorted({name for origin in origins for name in origin.inputs})
    return inputs, lumis, sum(counts) if len(counts) == len(origins) else None


def _files_of(attempt: Accepted) -> Iterator[tuple[str, str, OutputFile | ReturnedFile]]:
    """Yield each output with its name in the job's folder at the destination, and the name that it was given.

    The job's report is not trusted, so a file must be one that its task asks for.
    """
    request, report, job_id = attempt.task.request, attempt.report, attempt.job.id
    if report.returned is None and not report.outputs:
        raise Refuse(f"{request.name} ran under an earlier release, which kept no checksums of its outputs.")
    stored = [file for file in report.outputs if file.kind is not FileKind.LOG]
    names = [
        *(_stored_name(request, job_id, file) for file in stored),
        *(f.name for f in report.returned or ()),
    ]
    files: list[OutputFile | ReturnedFile] = [*stored, *(report.returned or ())]
    for name, file in zip(names, files, strict=True):
        if attempt.spec.command:
            output = name.partition("/")[2] if name.startswith(f"{job_id}/") else None
        else:
            output = job_files(request, job_id).get(first_file(request, job_id, name) or "")
        if not output or {"", ".", ".."} & {*name.split("/")}:
            listed = file.lfn if isinstance(file, OutputFile) else file.name
            raise Refuse(
                f"Job {job_id} of {request.name} lists {quoted(listed, 500)}, which is not its output."
            )
        yield name, output, file


def _stored_name(request: TaskRequest, job_id: str, file: OutputFile) -> str:
    if not (folder := request.output.folder):
        return name_in_folder(request, job_id, file.lfn)
    above, _, name = file.lfn.partition(f"{folder.path}/")
    first, slash, rest = name.partition("/")
    return "" if above else "".join(first.rsplit(f"_recover{folder.recovery}", 1)) + slash + rest


def with_present_input(task: Evidence, source: Ledger, had: Mapping[int, Dataset]) -> Evidence:
    """Compare a chained task with its input as that is now. `had` is the input of each of its rounds."""
    stored, present = task.input.dataset, outputs_as_input(source, task.request)
    excluded = {file.lfn for file in stored.excluded}
    now = {file.lfn: file for file in present.files if file.lfn not in excluded}
    versions = {number: {file.lfn: file for file in dataset.files} for number, dataset in had.items()}
    outdated = {}
    for job_id, attempt in task.accepted.items():
        given = versions.get(attempt.job.round.number, task.input.files)
        for name in works.files_of(attempt.read):
            if (origin := name in given and given[name].origin) and not origin.is_like(now.get(name)):
                outdated[job_id] = (
                    f"its input {name} no longer counts: job {origin.job} of {origin.task} has since run "
                    "again or failed"
                )
    earlier = {name: file for files in (task.input.files, *versions.values()) for name, file in files.items()}
    files = list((earlier | now).values())
    lumis_known = present.lumis_known and all(file.lumis for file in files)
    is_readable = can_be_read(source, task.request)
    return dataclasses.replace(
        task,
        input=works.Input(task.request, replace(stored, files=files, lumis_known=lumis_known)),
        reports={job_id: report for job_id, report in task.reports.items() if job_id not in outdated},
        lost={**task.lost, **outdated},
        source=source,
        withdrawn=frozenset(earlier.keys() - now.keys() if is_readable else ()),
    )
