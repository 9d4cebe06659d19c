"""What a user asks for. A task file, a JDL file and a crabserver record all become a TaskRequest."""

import re
import time

from worker.errors import Refuse, quoted
from worker.model.base import ArtifactRef, Format, Frozen, LumiRanges
from worker.model.jobs import JobSpec, Resources

AdScalar = str | bool | int | float
AdValue = AdScalar | list[AdScalar]
"""A value in `[Ads]`."""

TASK_NAME = re.compile(r"[A-Za-z0-9_:-]{1,232}")
"""The pattern of a task's name."""
LOCAL = "local"
"""The `origin` of a task that came from the command line."""


class Submitter(Frozen, frozen=True, kw_only=True):
    """Whose task it is. `name` is the login."""

    name: str
    dn: str | None = None
    vo: str | None = None
    role: str | None = None
    group: str | None = None


class GpuRequest(Frozen, frozen=True, kw_only=True):
    """What a job needs of its GPU."""

    memory_mb: int | None = None
    min_capability: str | None = None
    max_capability: str | None = None
    runtime: str | None = None


class MergeRequest(Frozen, frozen=True, kw_only=True):
    """How a task's outputs are joined into larger files."""

    max_size_mb: float = 2000
    commands: dict[str, tuple[str, ...]] = {}
    """By the name of the output. An output that has none is merged as a ROOT file."""

    @staticmethod
    def check_command(words: tuple[str, ...], what: str) -> None:
        """Raise Refuse unless the words can be a command. The message calls them `what`."""
        if words[1:].count("{inputs}") != 1 or not any("{output}" in word for word in words[1:]):
            raise Refuse(
                f"{what} needs a program, {{output}}, and {{inputs}} as an item of its own. It is run "
                'without a shell, as in ["sort", "-o", "{output}", "{inputs}"].'
            )
        if "\0" in "".join(words):
            raise Refuse(f"{what} holds a NUL character, which no program can be given.")


class Payload(Frozen, frozen=True, kw_only=True):
    """The program that each job runs."""

    job_type: str = "Analysis"
    """Analysis or PrivateMC."""
    script: str | None = None
    """A file name in the sandbox."""
    script_args: tuple[str, ...] = ()
    output_files: tuple[str, ...] = ()
    edm_output_files: tuple[str, ...] = ()
    tfile_output_files: tuple[str, ...] = ()
    release: str | None = None
    scram_arch: str | None = None
    min_microarch: str | None = "any"
    generator: str | None = None
    one_event_mode: bool = False
    gpu: GpuRequest | None = None
    container_image: str | None = None
    """None leaves it to the user's settings, and "" is no container."""
    merge: MergeRequest | None = None
    """Set in a task that merges another's outputs. It has no script."""

    @property
    def all_outputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.edm_output_files + self.tfile_output_files + self.output_files))


class DataRequest(Frozen, frozen=True, kw_only=True):
    """The input, and how to cut it into jobs."""

    splitting: str = "Automatic"
    units_per_job: int | None = None
    """Files, lumis, events or, for Automatic, minutes."""
    total_units: float = 0
    """0 is everything, below 1 a fraction, otherwise a count."""
    events_per_lumi: int | None = None
    dataset: str | None = None
    secondary_dataset: str | None = None
    dbs_url: str | None = None
    blocks: tuple[str, ...] = ()
    user_files: tuple[str, ...] = ()
    exclude_files: tuple[str, ...] = ()
    """Names and patterns, as the user wrote them."""
    catalog: ArtifactRef | None = None
    """A local catalogue."""
    input_task: str | None = None
    """The task whose outputs are read. It is as the user typed it, until the task is enqueued."""
    input_outputs: tuple[str, ...] = ()
    """Names or patterns of that task's outputs. Empty is all of them."""
    lumi_mask: LumiRanges | None = None
    run_ranges: tuple[tuple[int, int], ...] = ()
    """(first, last) runs, applied on top of the mask."""
    use_parent: bool = False
    allow_invalid: bool = False
    partial_dataset: bool = False
    ignore_locality: bool = False

    @property
    def splits_by_lumi(self) -> bool:
        """Whether `splitting` is one of CRAB's algorithms that give each job a range of lumis."""
        return self.splitting.lower() in ("lumibased", "eventawarelumibased", "automatic")


class SiteRequest(Frozen, frozen=True, kw_only=True):
    """A task's site lists. * stands for any text."""

    whitelist: tuple[str, ...] = ()
    blacklist: tuple[str, ...] = ()
    ignore_global_blacklist: bool = False
    share_a_disk: bool | None = None
    """Whether an existing pool's nodes see the user's files. None leaves it to the settings."""


class OutputFolder(Frozen, frozen=True, kw_only=True):
    """A task's own folder within a storageSite that is a path. Its recoveries share it."""

    path: str
    claim: str
    """A random name. The folder is the task's as long as it holds .crab_task/<claim>."""
    recovery: int = 0
    """1 for the first recovery, and so on."""


class OutputRequest(Frozen, frozen=True, kw_only=True):
    """Where outputs go. Without a destination they come back through the schedd."""

    destination: str | None = None
    folder: OutputFolder | None = None
    lfn_base: str | None = None
    primary_dataset: str | None = None
    publish_name: str | None = None
    publish_dbs_url: str | None = None
    publish: bool = False
    transfer_outputs: bool = True
    save_logs: bool = False


class SandboxSources(Frozen, frozen=True, kw_only=True):
    """Where a sandbox's files are on the user's machine. Only that user's own commands ever open them."""

    files: dict[str, str]
    """A name in the sandbox, to the absolute path of that file or folder."""
    with_symlinks: tuple[str, ...] = ()
    """The names within which symbolic links are kept."""
    evaluated: dict[str, str] = {}
    """The path of the CMSSW configuration, to its SHA-256. The sandbox has only what it evaluated to."""


class JobPython(Frozen, frozen=True, kw_only=True):
    """The Python environment of the command that submitted a task."""

    program: str
    version: str
    is_environment: bool
    """Whether `python` and `python3` in the program's folder are this Python."""
    variables: dict[str, str]
    imports: tuple[str, ...]
    """The files and folders that hold its packages."""


class SharedDisk(Frozen, frozen=True, kw_only=True):
    """What a node of an existing pool must see of the user's machine. Only the job wrapper opens these."""

    python: JobPython | None = None
    input_roots: tuple[str, ...] = ()
    """Such as /home/. An input file whose name begins so is a file on the shared disk."""
    named: tuple[str, ...] = ()
    """The files and folders that the program's arguments name."""


class Label(Frozen, frozen=True, kw_only=True):
    """The sample of a campaign that a task works for. The sample's recoveries and its merge have it too."""

    campaign: str
    """The requestName of the campaign's file."""
    sample: str
    claim: str = ""
    """Set only while the sample's first task is being submitted: what lets it become that task."""
    input_campaign: str = ""
    """The campaign of the same user that the file's Data.inputTask names, if it names one."""


class TaskRequest(Frozen, frozen=True, kw_only=True):
    """A task as its user asked for it. Trust none of its text."""

    _format = Format(3)

    name: str
    user: Submitter
    label: Label | None = None
    payload: Payload = Payload()
    resources: Resources = Resources()
    data: DataRequest = DataRequest()
    sites: SiteRequest = SiteRequest()
    output: OutputRequest = OutputRequest()
    merge: MergeRequest | None = None
    """Asks for a further task, which merges this one's outputs."""
    jobs: tuple[JobSpec, ...] = ()
    """Jobs that the task lists itself, as a JDL file does. It then needs no discovery and no splitting."""
    dataset: ArtifactRef | None = None
    """In a recovery that lists its jobs: the Dataset that their files are from."""
    ids_above: int = 0
    """In a recovery: the tasks before it have used the job ids up to this one."""
    excluded: tuple[str, ...] = ()
    """In a recovery: the exact names of the files that it and the tasks before it leave out."""
    ads: dict[str, AdValue] = {}
    extra_jdl: tuple[str, ...] = ()
    sandbox: ArtifactRef | None = None
    """A compressed tar file, unpacked only on the execute node."""
    sandbox_sources: SandboxSources | None = None
    shared_disk: SharedDisk | None = None
    remote_sandbox: str | None = None
    """The sandbox's name at the front end, if it has yet to be fetched."""
    schedd: str | None = None
    collector: str | None = None
    activity: str | None = None
    fail_limit: int | None = None
    raise_limits: bool = True
    """Whether a job that is removed for memory, disk or run time gets a new round with more."""
    dry_run: bool = False
    origin: str = LOCAL
    """The front end that the task came from, and that hears of its progress."""
    warnings: tuple[str, ...] = ()

    @property
    def only_excludes(self) -> bool:
        """Whether it is a recovery that excludes all that was missing, and so has nothing to run."""
        return bool(self.excluded) and not self.jobs and self.data == DataRequest()


class ResubmitRequest(Frozen, frozen=True, kw_only=True):
    """None keeps what each job last asked for."""

    job_ids: tuple[str, ...] = ()
    """Empty means all failed jobs."""
    memory_mb: int | None = None
    runtime_min: int | None = None
    priority: int | None = None
    whitelist: tuple[str, ...] | None = None
    blacklist: tuple[str, ...] | None = None
    force: bool = False
    """Whether jobs in `job_ids` run again even if they have finished."""
    sandbox: ArtifactRef | None = None
    """The user's corrected files, for these jobs and all later rounds."""
    disk_mb: int | None = None


def merge_name(task: str) -> str:
    return f"{task}_merge"


def task_name(user: str, request_name: str, now: float) -> str:
    """Return CRAB's name for a task: YYMMDD_HHMMSS:<user>_crab_<request>."""
    if not re.fullmatch(r"[A-Za-z0-9_:-]{1,100}", request_name):
        raise Refuse(f"requestName {quoted(request_name)} must be 1 to 100 letters, digits, '-', '_' or ':'.")
    login = re.sub(r"[^A-Za-z0-9-]", "-", user)[:100]
    stamp = time.strftime("%y%m%d_%H%M%S", time.gmtime(now))
    return f"{stamp}:{login}_crab_{request_name}"
