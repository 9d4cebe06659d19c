"""Passes a case of parametric.jsonl through the JDL format. DIRAC 9.1.22 produced the expected results."""

from plugins.formats.jdl.jobs import Job, job_spec
from plugins.formats.jdl.parametric import expand
from plugins.formats.jdl.syntax import describe, parse
from plugins.settings import JdlSettings
from worker.errors import Refuse
from worker.settings import Settings

SETTINGS = Settings(jdl=JdlSettings(job_types=()))


def result(case: dict) -> object:
    try:
        description, _ = describe(parse(case["jdl"]))
        jobs = list(expand(description, case.get("max_jobs", 100), SETTINGS.jdl.max_expanded_mb))
        for number, job in enumerate(jobs, 1):
            job_spec(Job(job, str(number)), SETTINGS)
    except Refuse as error:
        return {"refused": error.code}
    return [{name: _plain(attribute.value) for name, attribute in job.items()} for job in jobs]


def _plain(value):
    return str(value) if isinstance(value, str) else [_plain(item) for item in value]
