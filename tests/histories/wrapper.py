"""The two files that a job sends back, in the wrapper's form. Its output names the inputs that it read."""

import zipfile
import zlib
from io import BytesIO

from actions.runtime.job.job import FORMAT
from actions.runtime.job.result import LOG, report_text

OUTPUT = "read.txt"
SITE, STORAGE = "T2_XX_Model", "T2_XX_Store"
DOOR = "davs://store.invalid/cms"
LONGEST_LOG = 100_000


def event_name(number):
    return f"event {number}"


def inputs_of(spec):
    """Return the names of a job's files, or of its events if it generates them."""
    if spec.first_event is None:
        return list(spec.files)
    return [event_name(number) for number in range(spec.first_event, spec.last_event + 1)]


def files_of(job, exit_code):
    """Return the result and the report. Only a job that has succeeded has an output."""
    spec, size = job.spec, job.dag.task.output_bytes
    name, output = f"read_{spec.id}.txt", "".join(f"{line}\n" for line in job.read).encode()
    report = {"format": FORMAT, "retry": job.retry, "exit_code": exit_code, "site": SITE, "wall_s": 1}
    members = {
        LOG: f"Job {spec.id}, as cluster {job.cluster} of {job.schedd.name}.".ljust(min(size, LONGEST_LOG))
    }
    if not exit_code:
        facts = {"size": len(output), "adler32": f"{zlib.adler32(output):08x}"}
        if target := job.dag.stageout:
            lfn = f"{target['lfn']}/0000/{name}"
            job.schedd.ledger.at_the_site[lfn] = output
            report |= {"returned": [], "outputs": [{"kind": "other", "lfn": lfn, "site": STORAGE, **facts}]}
        else:
            members[f"outputs/{name}"] = output
            report["returned"] = [{"name": name, **facts}]
        report |= {"output_bytes": size, **_what_is_left(spec, job.read)}
    packed = BytesIO()
    with zipfile.ZipFile(packed, "w") as result:
        for member, content in members.items():
            result.writestr(zipfile.ZipInfo(member), content)
    return packed.getvalue(), report_text(report)


def _what_is_left(spec, read):
    """A plain script that has read all its input says nothing of it. Each generated event is one lumi."""
    if read == inputs_of(spec):
        return {}
    if spec.first_event is None:
        return {"skipped": [name for name in spec.files if name not in read]}
    lumis = {str(spec.first_run): [(spec.first_lumi, spec.first_lumi + len(read) - 1)]} if read else {}
    return {"events": len(read), "lumis": lumis}
