"""Reads a JDL file into one task. If any of its jobs is refused, the whole task is."""

import difflib
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from plugins.formats import sources_of
from plugins.formats.jdl.inputs import InputData, Inputs
from plugins.formats.jdl.jobs import Job, job_spec
from plugins.formats.jdl.parametric import PLACEHOLDER, expand, is_parametric
from plugins.formats.jdl.syntax import (
    DEFINING,
    Attribute,
    Description,
    as_text,
    describe,
    parse,
    proper_name,
    without_effect,
)
from plugins.settings import JdlSettings
from worker.api import (
    JobSpec,
    Refuse,
    Services,
    Submitter,
    TaskFile,
    TaskRequest,
    check_site_lists,
    is_undecided,
    pack_sandbox,
    quoted,
    replace,
    task_name,
)


def read_task(file: TaskFile, services: Services) -> TaskRequest:
    settings, limits = services.settings, services.settings.limits
    description, warnings = describe(statements := parse(file.text))
    warnings += check_mistakes(statements, description)
    parametric = is_parametric(description)
    warnings += without_effect(description, parametric=parametric)
    inputs = Inputs(file.path.absolute().parent)
    input_data = InputData(description)
    jobs: list[JobSpec] = []
    job_groups = set()
    for attributes in expand(description, limits.max_jobs, settings.of(JdlSettings).max_expanded_mb):
        job = Job(attributes, str(len(jobs) + 1))
        try:
            jobs.append(input_data.checked(job, _checked(job, inputs, file.user, services)))
            job_groups.add(job.text("JobGroup"))
        except Refuse as error:
            raise Refuse(f"{error} (job {job.id})" if parametric else str(error), error.code) from None
    warnings += input_data.warnings()
    if inputs.logical_files:
        line = description["InputSandbox"].line
        warnings.append(
            f"line {line}: the LFN: entries of InputSandbox have no effect: they are not fetched."
        )
    if len(job_groups) > 1:
        line = description["JobGroup"].line
        warnings.append(f"line {line}: JobGroup has no effect unless it is the same for all jobs.")
    files = inputs.files
    return TaskRequest(
        name=task_name(file.user.name, _request_name(description, file.path.stem), file.now),
        user=file.user,
        jobs=tuple(jobs),
        ads={"JobGroup": min(job_groups)} if len(job_groups) == 1 and all(job_groups) else {},
        sandbox=pack_sandbox(files, file.artifacts, limits.max_sandbox_mb, limits=limits) if files else None,
        sandbox_sources=sources_of(files) if files else None,
        warnings=tuple(f"{file.path.name}: {warning}" for warning in warnings),
    )


def _checked(job: Job, inputs: Inputs, user: Submitter, services: Services) -> JobSpec:
    spec = job_spec(job, services.settings)
    assert spec.command and spec.resources and spec.needs
    owners = {"Owner": {user.name}}
    if not is_undecided(services.settings):
        owners["OwnerGroup"] = set(services.settings.access.groups.get(user.name, ()))
    for name, own in owners.items():
        if job.text(name) and job.text(name) not in own:
            known = ", ".join(sorted(own)) or "none"
            raise job.refusal(
                name, f"is {quoted(job.text(name), 50)}, but the submitter's is {known}.", "not_owner"
            )
    _check_sites(job, spec.resources.whitelist or (), spec.needs.banned_sites, services)
    return replace(spec, command=replace(spec.command, inputs=inputs.of(job, spec.command.executable)))


def _check_sites(job: Job, wanted: tuple[str, ...], banned: tuple[str, ...], services: Services) -> None:
    if wanted and all(any(fnmatchcase(site, ban) for ban in banned) for site in wanted):
        raise job.refusal("Site", "names only sites that the job also bans.", "all_sites_banned")
    # Only the static catalogue can be asked from the user's machine. The worker checks the sites in any case.
    if services.settings.sites.catalog == "static" and not is_undecided(services.settings):
        for name, lists in (("Site", (wanted, None)), ("BannedSite", (None, banned))):
            try:
                check_site_lists(services, *lists)
            except Refuse as error:
                raise job.refusal(name, f"is refused: {error}", error.code) from None


def _request_name(description: Description, file_name: str) -> str:
    label = as_text(description["JobName"].value)[:200] if "JobName" in description else ""
    for candidate in (re.sub(r"%([nj]|(\([\w.]*\))?s)", "", label), file_name):
        if name := "_".join(re.findall(r"[A-Za-z0-9-]+", candidate)).strip("_-"):
            return name[:100]
    return "jdl"


_DECISIVE = ("Parameters", "Arguments", "InputData", "InputSandbox", "OutputSandbox", "OutputData")
"""If one of these is lost to a typo, a job can succeed although it did other work or kept no result."""
_LISTS = tuple(name for name in _DECISIVE if name != "Arguments")


def check_mistakes(statements: Sequence[Attribute], description: Description) -> list[str]:
    """Refuse what DIRAC accepts although the jobs would not do what the user wrote. Returns warnings."""
    for attribute in description.values():
        _check_spelling(attribute, description)
    if is_parametric(description):
        _check_placeholders(description)
    elif any(PLACEHOLDER.search(as_text(attribute.value)) for attribute in description.values()):
        for name, attribute in description.items():
            if name.partition(".")[0] in DEFINING:
                raise attribute.refusal("needs Parameters, which gives the number of jobs.")
    return list(_repeated(statements, description))


def _repeated(statements: Sequence[Attribute], description: Description) -> Iterator[str]:
    for attribute in statements:
        last = description[proper_name(attribute.name)]
        if attribute.value and attribute.value != last.value:
            if last.name.partition(".")[0] in _LISTS:
                raise last.refusal(f"is given twice, first in line {attribute.line}. Join the two.")
            name = last.name[:100]
            yield f"line {attribute.line}: {name} is set again in line {last.line}, and that value is used."


def _check_spelling(attribute: Attribute, description: Description) -> None:
    stem, dot, sequence = attribute.name.partition(".")
    # DIRAC writes a Parameter with one value into each job of a parametric description.
    if stem in (*_DECISIVE, *DEFINING) or (stem == "Parameter" and isinstance(attribute.value, str)):
        return
    known = {name.lower(): name + dot + sequence for name in (*_DECISIVE, *DEFINING)}
    for close in difflib.get_close_matches(stem[:100].lower(), known, n=1, cutoff=0.9):
        if known[close] not in description:
            raise attribute.refusal(f"is not known. Did you mean {known[close]}?")


def _check_placeholders(description: Description) -> None:
    sequences = {name.partition(".")[2] for name in description if name.partition(".")[0] in DEFINING}
    known = {name.lower(): name for name in sequences if name}
    for attribute in description.values():
        for name in dict.fromkeys(PLACEHOLDER.findall(as_text(attribute.value))):
            if not name or name in sequences:
                _check_progression(attribute, name, description)
            elif close := difflib.get_close_matches(name[:100].lower(), known, n=1, cutoff=0.8):
                raise attribute.refusal(
                    f"has %({name})s, which is not a sequence. Did you mean %({known[close[0]]})s?"
                )


def _check_progression(user: Attribute, sequence: str, description: Description) -> None:
    suffix = f".{sequence}" if sequence else ""
    listed = description.get(f"Parameters{suffix}")
    if listed and (
        isinstance(listed.value, tuple) or not re.fullmatch(r"\s*\+?0*([2-9]|[1-9]\d+)\s*", listed.value)
    ):
        return
    if not any(f"Parameter{term}{suffix}" in description for term in ("Step", "Factor")):
        placeholder = f"%({sequence})s" if sequence else "%s"
        raise user.refusal(
            f"has {placeholder}, which would be the same in every job. "
            f"Set ParameterStep{suffix}: 1 to count, or 0 if that is meant."
        )
