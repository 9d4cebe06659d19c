"""The keys of a task file. They are those of crabConfig.py, and the string under each documents it."""

from typing import Annotated, Any

import msgspec

from worker.api import Frozen

AtLeastOne = Annotated[int, msgspec.Meta(ge=1, lt=2**62)]


class General(Frozen, frozen=True):
    requestName: str | None = None
    """Part of the task's name: letters, digits, `-`, `_` and `:`. By default the file's name."""
    transferOutputs: bool = True
    """Whether the outputs are kept."""
    transferLogs: bool = False
    """Whether logs go to `storageSite` too."""
    activity: str | None = None
    """The activity under which the task appears in monitoring."""
    failureLimit: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = None
    """A round stops once more jobs than this have ended, and most of them have failed."""
    workArea: str | None = None
    """Ignored: a task is known by its name, and has no project folder."""
    instance: str = "prod"
    """Ignored, with a warning: the task goes to this TaskWorker."""
    restHost: str | None = None
    """Ignored, like `instance`."""
    dbInstance: str | None = None
    """Ignored, like `instance`."""


class JobType(Frozen, frozen=True):
    pluginName: str = "Analysis"
    """`Analysis` reads input; `PrivateMC` generates events."""
    psetName: str | None = None
    """The CMSSW configuration. Submitting it needs `cmsenv`."""
    pyCfgParams: tuple[str, ...] = ()
    """The arguments of the CMSSW configuration."""
    scriptExe: str | None = None
    """The program, run as `<script> <job id> <scriptArgs...>`."""
    scriptArgs: tuple[str, ...] = ()
    """The script's arguments, passed without a shell. In a CMSSW release, `name="value"` loses its quotes,
    as in CRAB."""
    inputFiles: tuple[str, ...] = ()
    """Files and folders that the job finds in its folder, under their base names. Patterns such as `*.json`
    work."""
    outputFiles: tuple[str, ...] = ()
    """The files to keep. `mass.json` comes back as `mass_<job id>.json`. A job fails if one is missing."""
    disableAutomaticOutputCollection: bool = False
    """Keep only `outputFiles`, not all that the CMSSW configuration writes."""
    sendExternalFolder: bool = False
    """Send `$CMSSW_BASE/external` too."""
    sendVenvFolder: bool = False
    """Send `$CMSSW_BASE/venv` too."""
    sendPythonFolder: bool = True
    """Ignored: `$CMSSW_BASE/python` is always sent."""
    allowUndistributedCMSSW: bool = False
    """Ignored: releases are not checked against a list."""
    maxMemoryMB: int = 2000
    """The memory of one job, for all its cores together."""
    maxDiskMB: int | None = None
    """The disk space that one job asks for. By default the pool's own default, which is about 1 GB from
    HTCondor 25 on. CRAB does not have this key."""
    numCores: int = 1
    """The cores of one job."""
    maxJobRuntimeMin: int | None = None
    """The wall time of one job. By default 1250; on an existing pool, whatever the pool allows."""
    jobsPerSlot: int = 1
    """Up to this many jobs, at most 100, [run in turn in one slot](packs.md). That saves most of the time of
    short jobs. Without `maxJobRuntimeMin` they share its default. CRAB does not have this key."""
    raiseLimits: bool = True
    """Whether a job that is removed for memory, disk or wall time is run again automatically, with more."""
    priority: int = 10
    """The priority among the user's own tasks. Higher runs first."""
    scramArch: str | None = None
    """The platform, such as `el9_amd64_gcc12`. With `psetName`, by default that of the environment."""
    minMicroarch: str = "any"
    """The oldest processor type that may run the jobs, such as `x86-64-v3`. With `psetName`, by default that
    of the environment."""
    cmsswRelease: str | None = None
    """Without `psetName`: run inside this release, with any `PSet.py` and `PSet.pkl` from `inputFiles`."""
    containerImage: str | None = None
    """On an existing pool: the image in which jobs run, as a full path that the nodes see or as
    `docker://...`. `none` switches off the one in the settings."""
    eventsPerLumi: AtLeastOne | None = None
    """For `PrivateMC`: the events in one lumi. By default 100; with `psetName`, all events of a job."""
    generator: str | None = None
    """`lhe` if the events are read from LHE files. With `psetName`, its source decides."""
    externalPluginFile: str | None = None
    """Refused: it extends CRAB's own client."""
    copyCatTaskname: str | None = None
    """Ignored. It belongs to `pluginName = "CopyCat"`, which is refused."""
    copyCatInstance: str | None = None
    """Ignored, like `copyCatTaskname`."""
    copyCatWorkdir: str | None = None
    """Ignored, like `copyCatTaskname`."""


class Data(Frozen, frozen=True):
    splitting: str = "Automatic"
    """`Automatic`, `FileBased`, `LumiBased`, `EventAwareLumiBased` or `EventBased`."""
    unitsPerJob: AtLeastOne | None = None
    """The size of a job: minutes, files, lumis or events, depending on `splitting`."""
    totalUnits: float = 0
    """How much of the input to process. 0 or -1 is everything, below 1 a fraction, otherwise a count."""
    lumisPerFile: AtLeastOne | None = None
    """For `PrivateMC`: the lumis that each job makes."""
    inputDataset: str | None = None
    """A dataset in DBS, or a Rucio container as `scope:name`."""
    secondaryInputDataset: str | None = None
    """A second dataset. Each job also gets those of its files that hold the job's lumis."""
    inputDBS: str | None = None
    """The DBS instance: `global`, `phys03` or a URL that the service allows."""
    inputBlocks: tuple[str, ...] = ()
    """Only these blocks of the dataset, by their names or the part after `#`."""
    userInputFiles: tuple[str, ...] = ()
    """The files to read, each once. An item is a file's name, a folder or a pattern on this machine, or a
    text file of names."""
    excludeFiles: tuple[str, ...] = ()
    """Files of the input to leave out: names, patterns, or a text file of them. CRAB lacks this key."""
    catalog: str | None = None
    """A JSON file that lists input files."""
    inputTask: str | None = None
    """One of your tasks, whose outputs are the input. This task waits until they are whole."""
    inputTaskOutputs: tuple[str, ...] = ()
    """Which of that task's `outputFiles` to read, by name or pattern. Needed if it has several."""
    lumiMask: str | None = None
    """A certification JSON file, or its http(s) address."""
    runRange: str | int | None = None
    """Only these runs, such as `"193093-193999,198050"`."""
    useParent: bool = False
    """Give each job the parents of its files."""
    allowNonValidInputDataset: bool = False
    """Accept a dataset that is not VALID."""
    partialDataset: bool = False
    """Run on the part of the input that can be read, and list the rest as missing."""
    ignoreLocality: bool = False
    """Run at any site, not only where the data is."""
    outLFNDirBase: str | None = None
    """With `storageSite`: the folder for the outputs. By default `/store/user/<login>/`."""
    outputPrimaryDataset: str | None = None
    """With `storageSite`: the first folder under `outLFNDirBase`."""
    outputDatasetTag: str | None = None
    """With `storageSite`: the second folder under `outLFNDirBase`. By default `crab_<requestName>`."""
    publication: bool | None = None
    """Whether the outputs are published in DBS, which works only for tasks from crabserver. In a task file,
    true is refused, except on the local pool. As in CRAB, it defaults to true with `psetName` and
    `storageSite`."""
    publishDBS: str | None = None
    """The DBS instance to publish in."""


class Accelerator(Frozen, frozen=True):
    GPUMemoryMB: AtLeastOne | None = None
    """The least GPU memory."""
    GPUMinimumCapability: str | float | None = None
    """The lowest compute capability, such as `"7.5"`."""
    GPUMaximumCapability: str | float | None = None
    """The highest compute capability, such as `"9.0"`."""
    GPURuntime: str | None = None
    """The CUDA runtime that the GPU must support, such as `"12.4"`."""


class Site(Frozen, frozen=True):
    whitelist: tuple[str, ...] = ()
    """Run only at these sites. `*` matches any text."""
    blacklist: tuple[str, ...] = ()
    """Never run at these sites."""
    ignoreGlobalBlacklist: bool = False
    """Also run at sites that are on the global blacklist."""
    storageSite: str | None = None
    """The site that stores the outputs, or the path of a folder: they then go to `<folder>/<requestName>/`.
    Without it they come back to the service, for `getoutput`."""
    sharedDisk: bool | None = None
    """On an existing pool: whether jobs get your Python environment, and check that their node sees it and
    your files. By default they do."""
    requireAccelerator: bool = False
    """One GPU per job."""
    acceleratorParams: Accelerator | None = None


class Merge(Frozen, frozen=True):
    maxSizeMB: Annotated[float, msgspec.Meta(gt=0, le=50_000)] = 2000
    """The most that goes into one merged file. An output that is larger stays as it is."""
    command: tuple[str, ...] | dict[str, tuple[str, ...]] = ()
    """The program that merges, such as `["sort", "-o", "{output}", "{inputs}"]`, run without a shell. Or a
    table that has one for some of the `outputFiles`. Only ROOT files need none."""


class User(Frozen, frozen=True):
    voGroup: str | None = None
    """The VOMS group of the proxy."""
    voRole: str | None = None
    """The VOMS role of the proxy."""


class Debug(Frozen, frozen=True):
    extraJDL: tuple[str, ...] = ()
    """Extra lines for the jobs' HTCondor submit file."""
    scheddName: str | None = None
    """Use only this schedd."""
    collector: str | None = None
    """Use the pool of this collector. The service must allow it."""
    oneEventMode: bool = False
    """In a CMSSW release: each job processes only one event."""


RENAMED = {
    "General.transferOutput": "transferOutputs",
    "General.saveLogs": "transferLogs",
    "JobType.maxmemory": "maxMemoryMB",
    "JobType.maxjobruntime": "maxJobRuntimeMin",
    "JobType.allowNonProductionCMSSW": "allowUndistributedCMSSW",
    "Data.outLFN": "outLFNDirBase",
    "Data.dbsUrl": "inputDBS",
    "Data.publishDbsUrl": "publishDBS",
    "Data.userInputFile": "userInputFiles",
    "Data.secondaryDataset": "secondaryInputDataset",
    "Data.primaryDataset": "outputPrimaryDataset",
    "Data.publishDataName": "outputDatasetTag",
}
"""Key names that CRAB has retired, each with its current name in the same section."""

_SECTIONS = {"general": "General", "job_type": "JobType", "data": "Data", "site": "Site", "user": "User"}


class CrabFile(Frozen, frozen=True, rename={**_SECTIONS, "ads": "Ads", "debug": "Debug", "merge": "Merge"}):
    general: General = General()
    job_type: JobType = JobType()
    data: Data = Data()
    site: Site = Site()
    merge: Merge | None = None
    """Adds a task that joins each kind of output into larger files."""
    user: User = User()
    debug: Debug = Debug()
    ads: dict[str, Any] = {}
    """Text, numbers, booleans and lists of those, put on the DAG and on every job with their types."""
