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
    """For monitoring."""
    failureLimit: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = None
    """A round stops once more jobs than this have ended and most of them failed."""
    workArea: str | None = None
    """Passed over: tasks go by their names, and have no folder."""
    instance: str = "prod"
    """Passed over, with a warning: the task goes to this TaskWorker."""
    restHost: str | None = None
    """Likewise."""
    dbInstance: str | None = None
    """Likewise."""


class JobType(Frozen, frozen=True):
    pluginName: str = "Analysis"
    """`Analysis` reads input; `PrivateMC` generates events."""
    psetName: str | None = None
    """The CMSSW configuration. Submitting it needs `cmsenv`."""
    pyCfgParams: tuple[str, ...] = ()
    """Its arguments."""
    scriptExe: str | None = None
    """The program, run as `<script> <job id> <scriptArgs...>`."""
    scriptArgs: tuple[str, ...] = ()
    """Passed as they are, with no shell. With a release, `name="value"` loses its quotes, as in CRAB."""
    inputFiles: tuple[str, ...] = ()
    """Files and folders that the job finds in its folder, under their base names. Patterns such as `*.json`
    work."""
    outputFiles: tuple[str, ...] = ()
    """`mass.json` comes back as `mass_<job id>.json`. A missing one fails the job."""
    disableAutomaticOutputCollection: bool = False
    """Keep only `outputFiles`, not all that the CMSSW configuration writes."""
    sendExternalFolder: bool = False
    """Send `$CMSSW_BASE/external` too."""
    sendVenvFolder: bool = False
    """Send `$CMSSW_BASE/venv` too."""
    sendPythonFolder: bool = True
    """Passed over: it is always sent."""
    allowUndistributedCMSSW: bool = False
    """Passed over: releases are not checked against a list."""
    maxMemoryMB: int = 2000
    """For the whole job."""
    numCores: int = 1
    """Per job."""
    maxJobRuntimeMin: int = 1250
    """Wall time."""
    raiseLimits: bool = True
    """Whether a job that is removed for memory or wall time runs again with more, unasked."""
    priority: int = 10
    """Among the user's own tasks; higher goes first."""
    scramArch: str | None = None
    """The platform, such as `el9_amd64_gcc12`. With `psetName`, by default that of the environment."""
    minMicroarch: str = "any"
    """Such as `x86-64-v3`. With `psetName`, by default that of the environment."""
    cmsswRelease: str | None = None
    """Without `psetName`: run inside this release, with any `PSet.py` and `PSet.pkl` from `inputFiles`."""
    eventsPerLumi: AtLeastOne | None = None
    """For `PrivateMC`. By default a job makes one lumi with `psetName`, and otherwise a lumi has 100."""
    generator: str | None = None
    """`lhe` if the events are read from LHE files. With `psetName`, its source decides."""
    externalPluginFile: str | None = None
    """Refused: it extends CRAB's own client."""
    copyCatTaskname: str | None = None
    """Passed over. It serves `pluginName = "CopyCat"`, which is refused."""
    copyCatInstance: str | None = None
    """Likewise."""
    copyCatWorkdir: str | None = None
    """Likewise."""


class Data(Frozen, frozen=True):
    splitting: str = "Automatic"
    """`Automatic`, `FileBased`, `LumiBased`, `EventAwareLumiBased` or `EventBased`."""
    unitsPerJob: AtLeastOne | None = None
    """Minutes, files, lumis or events, by the algorithm."""
    totalUnits: float = 0
    """0 or -1 is everything, below 1 a fraction, otherwise a count."""
    lumisPerFile: AtLeastOne | None = None
    """For `PrivateMC`: the lumis that each job makes."""
    inputDataset: str | None = None
    """A dataset in DBS, or a Rucio container as `scope:name`."""
    secondaryInputDataset: str | None = None
    """Its files are matched to the input's by their lumis."""
    inputDBS: str | None = None
    """`global`, `phys03` or a URL that the site allows."""
    inputBlocks: tuple[str, ...] = ()
    """Only these blocks of the dataset, by their names or the part after `#`."""
    userInputFiles: tuple[str, ...] = ()
    """Names that are handed to the jobs as they are: one file in each item, and each file once."""
    catalog: str | None = None
    """A JSON file that lists input files."""
    lumiMask: str | None = None
    """A certification JSON file, or its http(s) address."""
    runRange: str | int | None = None
    """Such as `"193093-193999,198050"`."""
    useParent: bool = False
    """Give each job the parents of its files."""
    allowNonValidInputDataset: bool = False
    """Accept a dataset that is not VALID."""
    partialDataset: bool = False
    """Run on the part of the input that can be read, and list the rest as missing."""
    ignoreLocality: bool = False
    """Run at any site, not only where the data is."""
    outLFNDirBase: str | None = None
    """With `storageSite`; by default `/store/user/<login>/`."""
    outputPrimaryDataset: str | None = None
    """With `storageSite`: the first folder under that."""
    outputDatasetTag: str | None = None
    """With `storageSite`: the second. By default `crab_<requestName>`."""
    publication: bool | None = None
    """Only for tasks from crabserver; in a task file, true is refused, except on the local pool. As in CRAB,
    it is true by default with `psetName` and `storageSite`."""
    publishDBS: str | None = None
    """Where that would be."""


class Accelerator(Frozen, frozen=True):
    GPUMemoryMB: AtLeastOne | None = None
    """At least this much."""
    GPUMinimumCapability: str | float | None = None
    """Such as `"7.5"`."""
    GPUMaximumCapability: str | float | None = None
    """Such as `"9.0"`."""
    GPURuntime: str | None = None
    """Such as `"12.4"`."""


class Site(Frozen, frozen=True):
    whitelist: tuple[str, ...] = ()
    """Only these sites; `*` matches any text."""
    blacklist: tuple[str, ...] = ()
    """Not these."""
    ignoreGlobalBlacklist: bool = False
    """Also run at sites that are banned for all."""
    storageSite: str | None = None
    """Where outputs go. Without it they come back for `getoutput`."""
    requireAccelerator: bool = False
    """One GPU per job."""
    acceleratorParams: Accelerator | None = None


class User(Frozen, frozen=True):
    voGroup: str | None = None
    """The VOMS group of the proxy."""
    voRole: str | None = None
    """The VOMS role of the proxy."""


class Debug(Frozen, frozen=True):
    extraJDL: tuple[str, ...] = ()
    """Lines as in a submit file."""
    scheddName: str | None = None
    """Use only this schedd."""
    collector: str | None = None
    """Use this pool, among those that the site allows."""
    oneEventMode: bool = False
    """With a release: one event per job."""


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
"""The names that CRAB has retired, each with today's in the same section."""

_SECTIONS = {"general": "General", "job_type": "JobType", "data": "Data", "site": "Site", "user": "User"}


class CrabFile(Frozen, frozen=True, rename={**_SECTIONS, "ads": "Ads", "debug": "Debug"}):
    general: General = General()
    job_type: JobType = JobType()
    data: Data = Data()
    site: Site = Site()
    user: User = User()
    debug: Debug = Debug()
    ads: dict[str, Any] = {}
    """Text, numbers, booleans and lists of those, put on the DAG and on every job with their types."""
