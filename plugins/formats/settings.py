"""The settings of the task formats."""

from worker.api import Count, PluginSettings, Positive, Seconds


class JdlSettings(PluginSettings, frozen=True):
    """DIRAC-style JDL files."""

    table = "jdl"
    published = (
        *("job_types", "default_cpu_time", "cpu_time_bounds", "default_priority", "priority_bounds"),
        *("processor_bounds", "default_memory_mb", "max_input_data", "max_expanded_mb"),
    )

    job_types: tuple[str, ...] = ("User", "Test")
    """The values that JobType may have. An empty list allows any."""
    default_cpu_time: Positive = 86400
    """The CPUTime of a job that gives none."""
    cpu_time_bounds: tuple[Positive, Positive] = (100, 500_000)
    """The lowest and the highest CPUTime."""
    default_priority: Count = 1
    """The Priority of a job that gives none."""
    priority_bounds: tuple[Count, Count] = (0, 10)
    """The lowest and the highest Priority."""
    processor_bounds: tuple[Positive, Positive] = (1, 1024)
    """The lowest and the highest number of processors."""
    default_memory_mb: Positive = 2000
    """The memory of a job that gives none."""
    max_input_data: Count = 499
    """The most files in one job's InputData."""
    max_expanded_mb: Positive = 50
    """The limit on the text of all jobs together, once the parameters are filled in."""

    def __post_init__(self) -> None:
        for name in ("cpu_time_bounds", "priority_bounds", "processor_bounds"):
            lowest, highest = getattr(self, name)
            if lowest > highest:
                raise ValueError(f"{name} must be [lowest, highest]")


class TaskFileSettings(PluginSettings, frozen=True):
    """How commands read task files. Workers never read one."""

    table = "task_files"

    run_python: bool = True
    """Whether a `crabConfig.py`, or the file in `psetName`, may be run. It runs with the caller's rights, so
    switch this off where commands are run with the service's secrets."""
    time_limit_s: Seconds = 300
    """The time limit for running such a file."""
