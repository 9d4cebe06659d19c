"""The allow-lists for [Ads] and extraJDL. Operators extend them in the [extra_jdl] settings."""

import re
from typing import NamedTuple


def _words(text: str) -> frozenset[str]:
    return frozenset(text.lower().split())


COMMANDS = _words(
    """requirements rank request_disk request_gpus require_gpus gpus_minimum_memory gpus_minimum_capability
    gpus_maximum_capability gpus_minimum_runtime description job_max_vacate_time max_job_retirement_time"""
)
"""Submit commands that only steer matching or label the job."""

WORDS = r"[\w .,:@/+-]*"
VERSION = r"\d+(\.\d+)*"
_SIZE = r"\d+(\.\d+)? ?[KMGT]?B?"
PLAIN_FORMS = {
    "description": WORDS,
    "request_disk": _SIZE,
    "gpus_minimum_memory": _SIZE,
    "gpus_minimum_runtime": VERSION,
}
"""The commands whose values need not be expressions. A command that the operators add may take WORDS."""

ATTRIBUTES = _words(
    """ProjectName WantFlocking JobDescription Rank RequestDisk CMS_ALLOW_OVERFLOW CRAB_JobReleaseTimeout
    CRAB_NoWNStageout CRAB_StageoutPolicy DESIRED_SITES DESIRED_Archs DESIRED_OpSyses DESIRED_OpSysMajorVers
    REQUIRED_OS REQUIRED_ARCH REQUIRED_MINIMUM_MICROARCH RequiresGPU RequiresTools CRAB_RaiseLimits"""
)
"""The attributes that HTCondor or CRAB reads and that a user may still set. See `has_meaning`."""

POOLS_OWN_COMMANDS = re.compile(
    r"accounting_group(_user)?|concurrency_limits|nice_user|batch_name|request_(?!(memory|cpus|gpus|disk)$)\w+"
)
POOLS_OWN_ATTRIBUTES = re.compile(
    r"(want|require(?!ments$|d_)|request(?!(memory|cpus|gpus|disk)$)|acctgroup|batch)\w*"
    r"|accountinggroup|concurrencylimits|niceuser|jobbatchname|sendcredential"
)
"""Also allowed on an existing pool, in lower case. Its rules may ask for them, and it checks them itself."""

DAG_ATTRIBUTES = _words(
    "CRAB_* CMS_* DESIRED_* AccountingGroup ProjectName JobDescription JobGroup JOB_CMSSite"
)
"""The user's attributes that keep their names on the DAG job, for monitoring. "*" stands for any text.

That job runs on the schedd. All other names get DAG_LABEL in front, in case HTCondor one day acts on them.
"""
DAG_LABEL = "CRAB_Label_"
"""The prefix of the user's other attributes on the DAG job."""

CONSTANTS: dict[str, str | int] = {
    "crab_nownstageout": 1,
    "crab_raiselimits": False,
    "crab_stageoutpolicy": "remote",
    "desired_sites": "T2_CH_CERN,T2_US_MIT",
    "desired_archs": "X86_64",
    "desired_opsysmajorvers": "8,9",
    "required_os": "rhel9",
    "required_arch": "X86_64",
}
"""The attributes that the worker reads itself, so they cannot be expressions. Each has an example value."""

SPELLINGS = {
    "my.requirements": "requirements",
    "my.jobprio": "priority",
    "requestdisk": "request_disk",
    **{
        f"{prefix}request{resource}": f"request_{resource}"
        for prefix in ("", "my.")
        for resource in ("memory", "cpus", "gpus")
    },
}
"""Other names for a submit command."""


class Key(NamedTuple):
    key: str
    field: str
    """The name of a field of Resources."""


KEYS = {
    "request_memory": Key("JobType.maxMemoryMB", "memory_mb"),
    "request_cpus": Key("JobType.numCores", "cores"),
    "priority": Key("JobType.priority", "priority"),
}
"""The commands that set a key of the task instead. So the limits apply, and a resubmit can change them."""

RUN_TIMES = _words("MY.MaxWallTimeMins MY.MaxWallTimeMinsRun MY.EstimatedWallTimeMins")
"""CRAB overwrites these for each job."""

CERN_BATCH_RUN_TIMES = _words("MY.JobFlavour MY.MaxRuntime")
"""These set the run time in CERN's batch system, and mean nothing on the grid."""

FORGOT_THE_PLUS = re.compile(r"(crab|cms|desired|required)_\w+")
"""Attribute names with no + in front. HTCondor would take such a line for an unused macro."""

FUNCTIONS = _words(
    """ifThenElse isUndefined isError isString isInteger isReal isBoolean isList int real string bool floor
    ceiling round pow quantize random size sum avg min max member identicalMember anyCompare allCompare strcat
    join substr strcmp stricmp toUpper toLower split time stringListSize stringListSum stringListAvg
    stringListMin stringListMax stringListMember stringListIMember stringListsIntersect stringListSubsetMatch
    regexp regexpMember regexps versioncmp versionGT versionLT versionGE versionLE versionEQ"""
)
"""Functions that depend only on their arguments. None reads the host's users or maps, or evaluates text."""

MACROS = _words("Cluster ClusterId Process ProcId")

# Attributes to which HTCondor or CRAB gives a meaning. "*" stands for any ending.
_MEANINGFUL = """
    CRAB_* CMS_* CMSGroups DESIRED_* REQUIRED_* MaxWallTimeMins* EstimatedWallTimeMins RequiresGPU _*
    MATCH_* SUBMIT_* Remote* Orig* Last* Num* Total* Cumulative* Committed* Current* Entered* Cmd Args
    Arguments Env EnvDelim Environment Iwd* RootDir In Out Err Stream* Shell Interactive Manifest* PreCmd
    PreArg* PreEnv* PostCmd PostArg* PostEnv* PostExit* PreJobPrio* PostJobPrio* ToolDaemon* Hook* Transfer*
    ShouldTransferFiles WhenToTransferOutput OutputDestination OutputDirectory Preserve* Spool* Stage*
    Common* PublicInputFiles FailureFiles AppendFiles CompressFiles FetchFiles LocalFiles FileRemaps
    Encrypt* DontEncrypt* EraseOutput* Checkpoint* SuccessCheckpoint* MaxTransfer* LimitDirectoryAccess
    MountUnderScratch DropJobAdInSandbox UserLog* Starter* Shadow* Email* NotifyUser CoreSize StackSize
    x509* MyProxy* Auth* OAuth* Scitokens* Delegate* SendCredential Token* Claim* PublicClaim* Capability
    Owner User OsUser OSHomeDir NTDomain UidDomain FileSystemDomain RunAsOwner Load*Profile PrimaryUnixGroup
    Uid Gid RealUid AcctGroup* AccountingGroup NiceUser Submit* ConcurrencyLimits* FlockTo
    EffectiveFlockList ClusterId ProcId SubProcId GlobalJobId QDate MyType TargetType MyAddress Condor*
    AutoCluster* ServerTime Edited* CompletionDate ToE Termination* DAG* Managed* Schedd* Scheduler Startd*
    IsDaemonCore IsNoopJob Noop* Requirements Request* Require* RetryRequest* MaxRequest* MinHosts MaxHosts
    MachineAttr* MachineCount GPUs* MemoryUsage ResidentSetSize* ProportionalSetSize* ImageSize* DiskUsage*
    ExecutableSize* KeepClaimIdle Periodic* OnExit* Exit* Hold* Release* Remove* Requeue* Vacate* Kill*
    Suspend* Timer* Leave* Transform* OtherJobRemoveRequirements Allowed*Duration Deferral* Cron*
    NextJobStartDelay Skip* Dataflow* Nonessential Want* Grid* Globus* Batch* Arc*Application ArcData*
    ArcRte ArcResources CERequirements EC2* Gce* Azure* AWS* Annex* Cloud* Provisioner* Docker* Container*
    Java* JarFiles VM_* VMPARAM* Parallel* MPI* OCU* IsOCU* Chirp* InitialJobStatus MaxJobRetirementTime
    Rank ProjectName RunInstanceID JobAction JobAbort* JobAd* JobBatch* JobCool* JobCore* JobCurrent*
    JobDescription JobDisconnected* JobDuration JobExitCode
    JobFinished* JobId JobKeyword JobLast* JobLease* JobMachine*
    JobMaterialize* JobMax* JobNotification JobPid JobPreparing* JobPrio* JobRequires* JobRun* JobSet*
    JobStart* JobState JobStatus* JobSubmit* JobSuccess* JobUniverse JobVM* UseParrot Catalog*Path
    StagingDir
"""
# Ordinary words that merely begin like one of the families above.
_EVERYDAY = r"num(ber|events|files|lumis|jobs$)|origin$|author|stage$|stream$|total(events|files|lumis|units)"

_PATTERN = re.compile(
    f"(?!{_EVERYDAY})(" + "|".join(name.replace("*", r"\w*") for name in _MEANINGFUL.split()) + ")",
    re.IGNORECASE,
)


def has_meaning(attribute: str) -> bool:
    return _PATTERN.fullmatch(attribute) is not None
