"""The two files that a job sends back, in the wrapper's form. Its output names the inputs that it read."""

import zipfile
import zlib
from io import BytesIO

from actions.runtime.job.job import FORMAT
from actions.runtime.job.result import LOG, report_text

OUTPUT = "read.txt"
SITE = "T2_XX_Model"


def inputs_of(spec):
    """Return the names of a job's files, or of its events if it generates them."""
    return list(spec.files) or [f"event {n}" for n in range(spec.first_event, spec.last_event + 1)]


def files_of(job, exit_code):
    """Return the result and the report. Only a job that has succeeded has an output."""
    spec = job.node.spec
    name, output = f"read_{spec.id}.txt", "".join(f"{line}\n" for line in inputs_of(spec)).encode()
    report = {"format": FORMAT, "retry": job.retry, "exit_code": exit_code, "site": SITE}
    members = {LOG: f"Job {spec.id}, as cluster {job.cluster} of {job.schedd.name}."}
    if not exit_code:
        members[f"outputs/{name}"] = output
        report["returned"] = [{"name": name, "size": len(output), "adler32": f"{zlib.adler32(output):08x}"}]
        report["output_bytes"] = job.dag.task.output_bytes
    packed = BytesIO()
    with zipfile.ZipFile(packed, "w") as result:
        for member, content in members.items():
            result.writestr(zipfile.ZipInfo(member), content)
    return packed.getvalue(), report_text(report)
