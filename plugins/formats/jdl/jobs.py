"""Checks one job's attributes, and turns them into its command and its resource requests."""

import re
from urllib.parse import unquote

from plugins.formats.jdl.parametric import INTEGER
from plugins.formats.jdl.syntax import Block, Description, Value, as_text
from plugins.settings import JdlSettings
from worker.api import (
    NAME,
    JobSpec,
    QueueNeeds,
    Refuse,
    Resources,
    Settings,
    ShellCommand,
    quoted,
    runtime_for,
)

MAX_NAMES = 1000
_MEMORY_BOUNDS = (0, 2**31)
_NAME = re.compile(NAME)


class Job:
    """Reads attributes as the types that are expected of them. An empty one counts as not given."""

    def __init__(self, description: Description, job_id: str) -> None:
        self.description = description
        self.id = job_id

    def refusal(self, name: str, problem: str, code: str = "bad_value") -> Refuse:
        """Return an error at the line of the attribute `name`, or of its plural form."""
        attribute = self.description.get(name) or self.description[f"{name}s"]
        return attribute.refusal(problem, code)

    def text(self, name: str) -> str:
        value = self._value(name)
        if value and isinstance(value, tuple):
            raise self.refusal(name, "must be one text, not a list.")
        return (value and as_text(value).replace("%j", self.id)) or ""

    def items(self, name: str) -> list[str]:
        value = self._value(name)
        if isinstance(value, str):
            # The braces are those of a list parameter whose placeholder was in quotes.
            braced = value.startswith("{") and value.endswith("}")
            value = tuple(part.strip() for part in (value[1:-1] if braced else value).split(","))
        if any(isinstance(item, (tuple, Block)) for item in value):
            raise self.refusal(name, "must be a plain list, with no list or block inside.")
        return [as_text(item).replace("%j", self.id) for item in value if item]

    def names(self, *attributes: str) -> tuple[str, ...]:
        """Return the values of all `attributes` as a sorted set."""
        found: set[str] = set()
        for attribute in attributes:
            found.update(
                name for item in self.items(attribute) for part in item.split(",") if (name := part.strip())
            )
            if len(found) > MAX_NAMES:
                raise self.refusal(attribute, f"is over the limit of {MAX_NAMES} values.")
            for name in found:
                if not _NAME.fullmatch(name.replace("*", "x") if "Site" in attribute else name):
                    problem = f"holds {quoted(name, 50)}, but a name is letters, digits and _ . : + @ / -"
                    raise self.refusal(attribute, problem)
        return tuple(sorted(found))

    def wanted(self, name: str) -> tuple[str, ...]:
        return self.names(name) or self.names(f"{name}s")

    def banned(self, name: str) -> tuple[str, ...]:
        return self.names(f"Banned{name}", f"Banned{name}s")

    def integer(self, name: str, bounds: tuple[int, int]) -> int | None:
        text = self.text(name).strip()
        if not text:
            return None
        if not INTEGER.fullmatch(text):
            raise self.refusal(name, f"must be a whole number, not {quoted(text, 50)}.", "bad_number")
        if not bounds[0] <= int(text) <= bounds[1]:
            raise self.refusal(name, f"must be from {bounds[0]} to {bounds[1]}, not {text}.", "out_of_bounds")
        return int(text)

    def _value(self, name: str) -> Value:
        attribute = self.description.get(name)
        if attribute and isinstance(attribute.value, Block):
            raise self.refusal(name, "cannot be a [ ] block. If it is text, put it in quotes.")
        return attribute.value if attribute else ""


def job_spec(job: Job, settings: Settings) -> JobSpec:
    """Return the job without its input files, which only the user's machine can find."""
    jdl = settings.of(JdlSettings)
    command = _command(job)
    if len(job.items("InputData")) > jdl.max_input_data:
        raise job.refusal("InputData", f"is over the limit of {jdl.max_input_data} files.", "out_of_bounds")
    job_types = job.wanted("JobType")
    if jdl.job_types and (unknown := set(job_types).difference(jdl.job_types)):
        raise job.refusal("JobType", f"must be one of {', '.join(jdl.job_types)}, not {min(unknown)}.")
    cores, max_cores = _processors(job, jdl.processor_bounds)
    needs = QueueNeeds(
        cpu_time=job.integer("CPUTime", jdl.cpu_time_bounds) or jdl.default_cpu_time,
        grid_ces=job.wanted("GridCE"),
        platforms=job.wanted("Platform"),
        job_types=job_types,
        banned_sites=job.banned("Site"),
        banned_grid_ces=job.banned("GridCE"),
        banned_platforms=job.banned("Platform"),
        banned_job_types=job.banned("JobType"),
        tags=job.names("Tag", "Tags"),
        whole_node=job.text("WholeNode").strip().lower() in ("1", "y", "yes", "true"),
        max_cores=max_cores,
    )
    memory_mb = max(
        (job.integer(name, _MEMORY_BOUNDS) or 0) * unit
        for name, unit in (("MinRAM", 1), ("MaxRAM", 1), ("RAM", 1024))
    )
    priority = job.integer("Priority", jdl.priority_bounds)
    resources = Resources(
        memory_mb=memory_mb or jdl.default_memory_mb,
        runtime_min=runtime_for(needs, settings),
        cores=cores,
        priority=jdl.default_priority if priority is None else priority,
        whitelist=tuple(site for site in job.wanted("Site") if site.upper() != "ANY"),
    )
    files = tuple(job.items("InputData"))
    return JobSpec(id=job.id, files=files, command=command, resources=resources, needs=needs)


def _command(job: Job) -> ShellCommand:
    if "Executable" not in job.description:
        raise Refuse(
            'line 1, column 1: Executable is missing. Add a line such as Executable = "run.sh";',
            "no_executable",
        )
    executable = job.text("Executable").strip()
    if not executable:
        raise job.refusal("Executable", "cannot be empty.", "no_executable")
    environment = {}
    for entry in job.items("ExecutionEnvironment"):
        name, equals, value = (part.strip() for part in entry.partition("="))
        if not (equals and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)) or "%00" in value:
            raise job.refusal("ExecutionEnvironment", f"holds {quoted(entry, 50)}, which is not NAME=value.")
        environment[name] = unquote(value)
    # DIRAC looks for an LFN's file in the job's folder, under its base name.
    stored = [
        name.rpartition("/")[2] if name.upper().startswith("LFN:") else name
        for name in job.items("OutputData")
    ]
    return ShellCommand(
        executable=executable,
        arguments=job.text("Arguments"),
        stdout=job.text("StdOutput").strip() or "std.out",
        stderr=job.text("StdError").strip() or "std.err",
        outputs=tuple(dict.fromkeys([*job.items("OutputSandbox"), *stored])),
        environment=environment,
    )


def _processors(job: Job, bounds: tuple[int, int]) -> tuple[int, int | None]:
    exact, least, most = (job.integer(f"{which}NumberOfProcessors", bounds) for which in ("", "Min", "Max"))
    if exact:
        return exact, None
    if least and most and least > most:
        raise job.refusal("MinNumberOfProcessors", f"is {least}, which is above the maximum of {most}.")
    return least or bounds[0], most
