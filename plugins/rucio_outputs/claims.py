"""Checks the list of files that a job reports to have left in temporary storage."""

import re
from collections.abc import Mapping

from plugins.rucio_outputs.names import final_lfns, first_lfn
from worker.api import Succeeded, TaskRequest, outputs, quoted


def registration_fault(request: TaskRequest, job: Succeeded, storage_of: Mapping[str, str]) -> str | None:
    """Return why the job's files must not be registered, or None. The URL in its report is never used.

    `storage_of` gives the temporary storage site for each site where a job may have run.
    """
    if fault := outputs.report_fault(request, job.id, job.report):
        return fault
    files = job.report.outputs
    firsts = {first_lfn(request, job.id, file.lfn) for file in files}
    whole = firsts <= {file.lfn for file in files}
    if not whole or firsts not in [final_lfns(request, job.id, again) for again in (0, job.round)]:
        return "The job's report does not list the files that the job was to store."
    final, temporary = outputs.task_folder(request, ()), outputs.temporary_folder(request)
    temporary_site = storage_of.get(job.attempt.site or "*") or storage_of.get("*")
    for file in files:
        own, _, ending = (file.temporary_lfn or "").rpartition(".")
        if own != temporary + file.lfn.removeprefix(final) or not re.fullmatch("[0-9a-f]{16}", ending):
            return f"The job's report puts {file.lfn} outside its place in the task's temporary folder."
        if file.site != temporary_site:
            return (
                f"The job's report puts {file.lfn} at {quoted(file.site, 100)}, "
                "which is not its site's storage."
            )
    return None
