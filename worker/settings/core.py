"""The engine's tables of settings, apart from `[sites]` and `[stageout]`."""

from fnmatch import fnmatchcase
from typing import Annotated, Literal

import msgspec

from worker.model.request import LOCAL
from worker.model.states import Command
from worker.settings.base import Count, NonNegative, Positive, Seconds, Section

_CHECKS = ("CredentialCheck", "StageoutCheck", "RucioQuotaCheck")
_EVERY_ROUND = ("SiteMatcher", "DagmanCreator", "Uploader", "DagmanSubmitter", "DagmanResubmitter")
Names = Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]


class RetryPolicy(Section, frozen=True):
    max_retry: Count = 4
    """Retries after the first try."""
    retry_interval: tuple[NonNegative, ...] = (30, 60, 120, 0)
    """Seconds before each retry."""

    def __post_init__(self) -> None:
        if len(self.retry_interval) != self.max_retry:
            raise ValueError(
                f"max_retry is {self.max_retry}, but retry_interval has {len(self.retry_interval)} values"
            )


class ChainSettings(Section, frozen=True):
    """The actions of each command, by entry-point name. An action that a task has no use for is left out."""

    submit: Names = (*_CHECKS, "SandboxFetcher", "DataDiscovery", "Splitter", *_EVERY_ROUND)
    """For a new task."""
    resubmit: Names = _EVERY_ROUND
    """For every later round. Its last action follows the jobs."""
    kill: Names = ("DagmanKiller",)
    """For a kill."""
    recurring: tuple[str, ...] = (
        "Reconcile",
        "TellListeners",
        "ReadCollectors",
        "LookAtSchedds",
        "CollectResults",
        "Deliver",
        "CatchUp",
        "TidySpools",
        "Admit",
        "SweepStrays",
        "Expire",
        "RenewProxies",
        "ExplainIdleJobs",
        "SampleSchedds",
        "PollCrabserver",
        "ReportToCrabserver",
    )
    """Recurring actions. Those on which a guarantee rests, such as Reconcile, run even if left out."""
    before: dict[str, tuple[str, ...]] = {}
    """Further actions, by the action before which they run in every chain: DagmanCreator = ["Mine"]."""
    after: dict[str, tuple[str, ...]] = {}
    """Further actions, by the action after which they run in every chain."""
    also_recurring: tuple[str, ...] = ()
    """Further recurring actions."""

    def of(self, command: Command) -> tuple[str, ...]:
        """Return a chain with the further actions in their places."""
        listed = {Command.SUBMIT: self.submit, Command.RESUBMIT: self.resubmit, Command.KILL: self.kill}
        return tuple(
            name
            for anchor in listed[command]
            for name in (*self.before.get(anchor, ()), anchor, *self.after.get(anchor, ()))
        )


class EngineSettings(Section, frozen=True):
    """Workers and recovery."""

    processes: Positive = 4
    """Processes per worker. Calls to one schedd may occupy all but one."""
    lease_s: Seconds = 20
    """A step whose process is silent for this long counts as crashed."""
    grace_s: Seconds = 20
    """If a step has not started this long after it was due, its message is sent again."""
    reconcile_interval_s: Seconds = 2
    """How often overdue steps are looked for."""
    max_crashes: Positive = 5
    """A step that has crashed this often fails its task."""
    step_time_limit_s: Positive = 3600
    """A step that runs longer is killed, which counts as a crash."""
    recurring_time_limit_s: Seconds = 900
    """A recurring action that runs longer loses its lock, is reported, and is run again."""
    visibility_timeout_s: Positive = 180
    """When Redis hands out an unacknowledged message again. The same on every worker."""
    max_process_memory_mb: Positive = 300
    """A worker process that has grown past this is replaced after its step."""
    keep_days: NonNegative = 40
    """An ended task and its recoveries are deleted with their files this long after their last change."""
    cleanup_interval_s: Seconds = 60
    """How often expired tasks, their DAGs, and DAGs that can never start are removed."""


class ScheddSettings(Section, frozen=True):
    """Which schedds are used, and how."""

    weights: dict[str, NonNegative] = {}
    """The schedds to use, each with a weight; 0 only when a user names it. Empty: all that advertise
    CMSGWMS_Type = "crabschedd"."""
    owners: tuple[str, ...] = ()
    """If any are named, only the jobs of these Owners are seen. On an existing pool, by default yours."""
    other_collectors: tuple[str, ...] = ()
    """Collectors that a user may name besides `collector`."""
    picker: str = "capacity"
    """The schedd picker plugin."""
    max_dags: Positive = 200
    """Our live DAGs per schedd. HTCondor runs 200 for one owner unless told otherwise."""
    call_deadline_s: Seconds = 30
    """A call to a schedd or collector is cut after this long."""
    transfer_deadline_s: Seconds = 300
    """The deadline for a transfer of files. Results that miss it are fetched again with a longer one."""
    look_interval_s: Seconds = 10
    """How often each schedd is polled for our jobs. A long queue stretches a shorter interval to 3 s."""
    start_timeout_s: Seconds = 30
    """A DAG that is still held for spooling this long after the spool is replaced."""
    rest_after: Positive = 3
    """After this many failed submissions in a row, of more than one task, a schedd gets none for `rest_s`."""
    rest_s: Seconds = 300
    """How long that pause lasts. Then one task tries the schedd again."""
    collector_refresh_s: Seconds = 60
    """How long the collector's list of schedds is used without asking again."""
    collector_copy_s: Seconds = 3600
    """How long that list is used while the collector is down."""
    environment: dict[str, str] = {}
    """Added to the environment of every DAG job."""


class LimitSettings(Section, frozen=True):
    """What a task may ask for."""

    max_jobs: Positive = 100_000
    """Jobs per task."""
    max_round_jobs: Positive = 10_000
    """Jobs per DAG. A task with more runs in several rounds. One from crabserver is refused."""
    max_sandbox_mb: Positive = 120
    """Size of the packed sandbox."""
    max_task_file_mb: Positive = 20
    """Size of a task file."""
    max_runtime_min: Positive = 2750
    """A longer run time is lowered to this, with a warning."""
    max_memory_mb: Positive = 3000
    """Memory above both this and `memory_per_core_mb` times the cores is refused."""
    max_resubmit_memory_mb: Positive = 5000
    """Takes the place of `max_memory_mb` in later rounds."""
    memory_per_core_mb: Positive = 2500
    """More than this on one core draws a warning."""
    max_cores: Positive = 1024
    """Cores per job."""
    lifetime_days: Positive = 30
    """From a task's start until its DAGs are stopped and leave the queue."""
    max_unpacked_mb: Positive = 1200
    """Size of the sandbox's files, with those in the tar files that a job unpacks."""
    max_sandbox_files: Positive = 100_000
    """The number of files and folders in the sandbox, with those in the tar files that a job unpacks."""

    def max_jobs_from(self, origin: str) -> int:
        """Return the limit for a task of this origin. A front end knows only one DAG of a task's jobs."""
        return self.max_jobs if origin == LOCAL else min(self.max_jobs, self.max_round_jobs)


class JobSettings(Section, frozen=True):
    """Retries and removal of jobs."""

    retries: Count = 2
    """DAGMan's retries of a job within one round, for the exit codes below."""
    retry_delay_s: NonNegative = 900
    """The pause before each of those retries."""
    avoid_node_s: NonNegative = 600
    """After that pause, a retry avoids the machines where the job has failed for this long, or for
    `retry_delay_s` if that is shorter. For the first half of that time, it also avoids their sites."""
    retry_exit_codes: tuple[int, ...] = (
        *(1, 134, 137, 8001, 8022, 8028, 10034, 10040, 10043),
        *(50115, 50513, 60307, 60311, 60324, 60403),
    )
    """The exit codes after which DAGMan retries a job. Their low 8 bits count too."""
    other_site_exit_codes: tuple[int, ...] = (8020, 8021)
    """The exit codes after which a job is retried in a new round, away from the sites where it failed.
    `retries` limits those rounds."""
    memory_factor: Annotated[float, msgspec.Meta(gt=1)] = 1.5
    """A job removed for memory gets this times what it asked for or used, whichever is more."""
    runtime_factor: Annotated[float, msgspec.Meta(gt=1)] = 1.5
    """A job removed for wall time gets this times as long."""
    max_raises: Count | None = None
    """How often a job gets more memory unasked, and likewise more disk or time. If unset, only the limits
    end that."""
    hung_below: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.02
    """A job removed for wall time gets no more time if it used less than this share of one core, since it
    probably hung. 0 switches this off."""
    gather_s: NonNegative = 300
    """While its round runs on, a failed job waits this long for others to share the next DAG."""
    max_live_rounds: Positive = 3
    """Live DAGs per task. Jobs that need a further one wait until one has ended. The waiting rounds of a
    large task leave one of these to its reruns."""
    max_idle: Positive = 1000
    """Idle jobs per DAG."""
    max_post: Positive = 10
    """POST scripts running at once per DAG."""
    failed_node_limit: Count | None = None
    """A round stops once more jobs than this have ended and most of them failed."""
    max_held_min: Seconds = 7
    """A job held for longer is removed, and retried."""
    max_idle_days: Seconds = 7
    """A job idle for longer is removed."""
    max_disk_kb: Positive = 20_000_000
    """A job that uses more disk is removed."""
    seconds_per_minute: Seconds = 60
    """The length of the minutes in which run times are given. Lower it to rehearse long tasks quickly."""
    token_service: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_-]+\Z")] | None = None
    """The OAuth service, such as cms_crab, whose token a schedd that has one sends along with every job.
    Users can read that token."""
    token_sites: tuple[str, ...] = ("*",)
    """The sites, or patterns, at which BEARER_TOKEN_FILE names that token."""
    token_min_release: Count = 15
    """BEARER_TOKEN_FILE is not set for jobs of a CMSSW series before this one."""


class AccessSettings(Section, frozen=True):
    """Who may do what."""

    users: tuple[str, ...] = ("*",)
    """Who may submit and resubmit: logins or patterns."""
    banned_users: tuple[str, ...] = ()
    """Who may neither submit nor resubmit. They can still kill their tasks."""
    disabled_commands: tuple[Command, ...] = ()
    """Commands that are refused: any of SUBMIT, RESUBMIT and KILL."""
    groups: dict[str, tuple[str, ...]] = {}
    """The groups of each login, for users whose credential names none."""


class CertificateSettings(Section, frozen=True):
    """The service's own identity towards crabserver, DBS, Rucio, CRIC and MyProxy."""

    certificate: str | None = None
    """A PEM file."""
    key: str | None = None
    """Its key, if that is in another file."""
    ca: str | None = None
    """A file or hashed folder of trusted authorities; by default the system's. For crabserver's S3 cache and
    the global blacklist, the system's are always trusted too."""


class Grant(Section, frozen=True):
    """Commands and attributes beyond the allow-lists, which some users may set to any value."""

    users: tuple[str, ...]
    """Logins, with * for any text."""
    commands: tuple[str, ...] = ()
    """Submit commands."""
    attributes: tuple[str, ...] = ()
    """Job attributes."""


class ExtraJdlSettings(Section, frozen=True):
    """What this site adds to the allow-lists for `[Ads]` and `extraJDL`."""

    commands: tuple[str, ...] = ()
    """Submit commands."""
    attributes: tuple[str, ...] = ()
    """Job attributes that have a meaning to HTCondor or CRAB."""
    functions: tuple[str, ...] = ()
    """ClassAd functions."""
    grants: dict[str, Grant] = {}
    """Additions for named users only, each under a name of your choice."""
    dag_attributes: tuple[str, ...] = ()
    """The task attributes that are also put on its DAG job under their own names; * stands for any text. The
    DAG job runs on the schedd, so it gets all others as CRAB_Label_<name>."""

    def for_user(self, login: str) -> "ExtraJdlSettings":
        """Return the lists with this user's grants added."""
        own = [grant for grant in self.grants.values() if any(fnmatchcase(login, u) for u in grant.users)]
        return ExtraJdlSettings(
            commands=(*self.commands, *(name for grant in own for name in grant.commands)),
            attributes=(*self.attributes, *(name for grant in own for name in grant.attributes)),
            functions=self.functions,
        )


class HookSettings(Section, frozen=True):
    """Job shapers, listeners and deliveries. All that are installed are used."""

    disabled: tuple[str, ...] = ()
    """The shapers, listeners and deliveries to switch off, by name."""
    interval_s: Seconds = 1
    """How often listeners are given new events."""
    retry_s: Seconds = 30
    """The pause before an event is sent again to a listener that failed on it."""
    keep_days: Seconds = 7
    """An event on which a listener keeps failing is dropped after this long, and written to the log."""


class StorageSettings(Section, frozen=True):
    """Free space in Redis and in the artifact store, and Redis's replicas."""

    redis_reserve_percent: Annotated[float, msgspec.Meta(ge=0, le=45)] = 10
    """New work is refused while less than this share of Redis's `maxmemory` is free. The memory that
    unfinished jobs are expected to take counts as used."""
    artifacts_reserve_mb: NonNegative = 1000
    """New work is refused while the artifact store has less than this free, or a tenth of its file system if
    that is less."""
    min_keep_days: NonNegative | None = None
    """Lets tasks be deleted before they expire, even if nobody has fetched their outputs. While less than
    twice a reserve is free, tasks that ended more than this many days ago are deleted, oldest first. By
    default none is."""
    without_replica: Literal["continue", "stop"] = "continue"
    """What happens while Redis's master has no replica: the service goes on, or it takes no request and
    starts no DAG until one is back."""
    replica_wait_s: Annotated[float, msgspec.Meta(ge=0.01, le=10)] = 5
    """How long a write on which a guarantee rests waits for a replica to confirm it."""


Port = Annotated[int, msgspec.Meta(gt=0, lt=65536)]


class MonitoringSettings(Section, frozen=True):
    """Flower, metrics and the service's health."""

    silence_s: Seconds = 30
    """A process of a worker that has shown no sign of its work for this long is reported as stopped."""
    flower_port: Port | None = None
    """Flower's port. By default `up` picks a free one and keeps it, and `celery -A worker flower` uses
    5555."""
    metrics_address: str = "127.0.0.1"
    """The address on which `taskworker metrics` listens. It asks for no login."""
    metrics_port: Port = 9808
    """The port on which it listens."""


class CatalogChoice(Section, frozen=True):
    """The keys of `[data]` that the engine reads."""

    catalog: str = "dbs"
    """The data catalogue plugin that looks up `inputDataset`."""
    file_catalog: str = "local"
    """The plugin that reads `Data.catalog`."""
    list_catalog: str = "user_files"
    """The plugin for a task that gives only `userInputFiles`."""


class CredentialChoice(Section, frozen=True):
    """The keys of `[credentials]` that the engine reads."""

    plugin: str = "none"
    """The credentials plugin: none, file or myproxy."""
    min_hours: NonNegative = 120
    """A DAG is submitted only with a proxy that lasts this long."""
    renew_below_hours: NonNegative = 48
    """A running DAG whose proxy has less left is given a new one."""
    renew_interval_s: Seconds = 3600
    """How often DAGs are checked for that."""
    siteconf: str | None = None
    """A copy of SITECONF. If a site's GlideinConfig/local-users.txt lists a user, that site is among the
    user's groups."""
