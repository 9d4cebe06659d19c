"""Translates CRAB's keys into a TaskRequest, both for task files and for crabserver's task records."""

import posixpath
import re
from collections.abc import Iterator

from plugins.formats.crab.schema import CrabFile, Site
from worker.api import (
    SPLITTERS,
    AdValue,
    DataRequest,
    Frozen,
    GpuRequest,
    LumiRanges,
    MergeRequest,
    Mistakes,
    OutputRequest,
    Payload,
    Refuse,
    Resources,
    SandboxSources,
    SiteRequest,
    Submitter,
    TaskRequest,
    file_lists,
    outputs,
    quoted,
    replace,
    share_of,
)
from worker.api import lumis as lumi_sets

JOB_TYPES = {"analysis": "Analysis", "privatemc": "PrivateMC"}
_BLOCK_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Prepared(Frozen, frozen=True, kw_only=True):
    """What a client works out on the user's machine, from files and from the environment."""

    release: str | None = None
    scram_arch: str | None = None
    microarch: str | None = "any"
    edm_outputs: tuple[str, ...] = ()
    tfile_outputs: tuple[str, ...] = ()
    reads_lhe: bool = False
    lumi_mask: LumiRanges | None = None
    catalog: str | None = None
    sandbox: str | None = None
    sandbox_sources: SandboxSources | None = None
    warnings: tuple[str, ...] = ()
    runtime_min: int = Resources().runtime_min
    """For a task that gives none."""
    can_publish: bool = False
    """True for a task from crabserver, since CRAB's Publisher serves only those."""


def request_of(
    config: CrabFile, name: str, user: Submitter, prepared: Prepared, mistakes: Mistakes
) -> TaskRequest:
    """Return the request. The caller must not use it if anything was added to `mistakes`."""
    job, site = config.job_type, config.site
    payload = _payload(config, prepared, mistakes)
    output = _output(config, payload, name, user)
    usual_min = share_of(prepared.runtime_min, job.jobsPerSlot)
    is_shortened = job.maxJobRuntimeMin is None and usual_min < prepared.runtime_min
    shortened = (
        f"With jobsPerSlot = {job.jobsPerSlot}, each job may run for {usual_min} min, its share of the usual "
        f"{prepared.runtime_min}. JobType.maxJobRuntimeMin sets another time."
    )
    return TaskRequest(
        name=name,
        user=replace(user, group=config.user.voGroup or None, role=config.user.voRole or None),
        payload=payload,
        resources=Resources(
            memory_mb=job.maxMemoryMB,
            runtime_min=usual_min if job.maxJobRuntimeMin is None else job.maxJobRuntimeMin,
            disk_mb=job.maxDiskMB,
            cores=job.numCores,
            priority=job.priority,
            per_slot=job.jobsPerSlot,
        ),
        data=_data(config, payload, prepared, mistakes),
        sites=SiteRequest(
            whitelist=site.whitelist,
            blacklist=site.blacklist,
            ignore_global_blacklist=site.ignoreGlobalBlacklist,
            share_a_disk=site.sharedDisk,
        ),
        output=output,
        merge=_merge(config, payload, mistakes),
        ads=_ads(config, mistakes),
        extra_jdl=config.debug.extraJDL,
        sandbox=prepared.sandbox,
        sandbox_sources=prepared.sandbox_sources,
        schedd=config.debug.scheddName,
        collector=config.debug.collector,
        activity=config.general.activity,
        fail_limit=config.general.failureLimit,
        raise_limits=job.raiseLimits,
        warnings=(
            *prepared.warnings,
            *_ignored_options(config, output, prepared),
            *[shortened] * is_shortened,
        ),
    )


def _payload(config: CrabFile, prepared: Prepared, mistakes: Mistakes) -> Payload:
    job = config.job_type
    job_type = JOB_TYPES.get(job.pluginName.strip().lower())
    if job_type is None:
        copies = job.pluginName.strip().lower() in ("copycat", "recover")
        mistakes.add(
            f"JobType.pluginName is {quoted(job.pluginName, 60)}; it must be one of Analysis, PrivateMC."
            + " Only `crab submit` can copy a task that crabserver holds." * copies,
            about="pluginName",
        )
    listed = [name.removeprefix("file:") for name in job.outputFiles]
    for name in listed:
        if "*" in name or "?" in name:
            mistakes.add(
                f"JobType.outputFiles has the pattern {quoted(name)}. Name each file, "
                "or let the script pack them into one."
            )
    edm, tfiles = (
        tuple(name for name in found if name in listed or not job.disableAutomaticOutputCollection)
        for found in (prepared.edm_outputs, prepared.tfile_outputs)
    )
    return Payload(
        job_type=job_type or "Analysis",
        script=job.scriptExe and job.scriptExe.rpartition("/")[2],
        script_args=job.scriptArgs,
        output_files=tuple(name for name in listed if name not in edm + tfiles),
        edm_output_files=edm,
        tfile_output_files=tfiles,
        release=prepared.release,
        scram_arch=prepared.scram_arch,
        min_microarch=prepared.microarch,
        # CRAB's client sends "pythia" with analysis tasks too.
        generator=(job.generator or ("lhe" if prepared.reads_lhe else None))
        if job_type == "PrivateMC"
        else None,
        one_event_mode=config.debug.oneEventMode,
        gpu=_gpu(config.site),
        container_image=job.containerImage and re.sub(r"(?i)\Anone\Z", "", job.containerImage.strip()),
    )


def _gpu(site: Site) -> GpuRequest | None:
    wanted = site.acceleratorParams
    if not site.requireAccelerator:
        return None
    if wanted is None:
        return GpuRequest()
    least, most = (
        None if version is None else str(version)
        for version in (wanted.GPUMinimumCapability, wanted.GPUMaximumCapability)
    )
    return GpuRequest(
        memory_mb=wanted.GPUMemoryMB, min_capability=least, max_capability=most, runtime=wanted.GPURuntime
    )


def _data(config: CrabFile, payload: Payload, prepared: Prepared, mistakes: Mistakes) -> DataRequest:
    data = config.data
    run_ranges: tuple[tuple[int, int], ...] = ()
    with mistakes.noted():
        run_ranges = lumi_sets.parse_run_range("" if data.runRange is None else str(data.runRange))
    events_per_lumi = config.job_type.eventsPerLumi
    if payload.job_type == "PrivateMC":
        with mistakes.noted():
            events_per_lumi = _events_per_lumi(config)
    dataset = data.inputDataset and data.inputDataset.strip()
    algorithms = {name.lower(): name for name in SPLITTERS.entries()}
    return DataRequest(
        splitting=algorithms.get(data.splitting.strip().lower(), data.splitting),
        units_per_job=data.unitsPerJob,
        total_units=0 if data.totalUnits < 0 else data.totalUnits,
        events_per_lumi=events_per_lumi,
        dataset=dataset,
        secondary_dataset=data.secondaryInputDataset,
        dbs_url=data.inputDBS if dataset else None,
        blocks=tuple(
            f"{dataset}#{name}" if dataset and _BLOCK_ID.fullmatch(name) else name
            for name in filter(None, map(file_lists.name_in, data.inputBlocks))
        ),
        user_files=tuple(filter(None, map(file_lists.name_in, data.userInputFiles))),
        exclude_files=data.excludeFiles,
        catalog=prepared.catalog,
        input_task=data.inputTask and data.inputTask.strip(),
        input_outputs=data.inputTaskOutputs,
        lumi_mask=prepared.lumi_mask,
        run_ranges=run_ranges,
        use_parent=data.useParent,
        allow_invalid=data.allowNonValidInputDataset,
        partial_dataset=data.partialDataset,
        ignore_locality=data.ignoreLocality,
    )


def _merge(config: CrabFile, payload: Payload, mistakes: Mistakes) -> MergeRequest | None:
    if config.merge is None:
        return None
    names, given = [posixpath.normpath(name) for name in payload.all_outputs], config.merge.command
    commands = (
        {posixpath.normpath(name): words for name, words in given.items()}
        if isinstance(given, dict)
        else dict.fromkeys(names if given else (), given)
    )
    if not (names and config.general.transferOutputs):
        mistakes.add("Merge has nothing to merge: the task keeps no JobType.outputFiles.")
    for name, words in commands.items():
        if name not in names:
            mistakes.add(f"Merge.command names {quoted(name)}, which is not one of the task's outputs.")
        with mistakes.noted():
            MergeRequest.check_command(words, "Merge.command")
    for name in names:
        if name not in commands and not name.lower().endswith(".root"):
            mistakes.add(
                f"The output {quoted(name)} is no ROOT file, so Merge.command must name a program for it."
            )
    return MergeRequest(max_size_mb=config.merge.maxSizeMB, commands=commands)


def _events_per_lumi(config: CrabFile) -> int | None:
    job, data = config.job_type, config.data
    if job.eventsPerLumi and data.lumisPerFile:
        raise Refuse("JobType.eventsPerLumi and Data.lumisPerFile say the same thing. Keep one of them.")
    if job.eventsPerLumi is not None or not data.unitsPerJob or not (data.lumisPerFile or job.psetName):
        return job.eventsPerLumi
    if (data.lumisPerFile or 1) > data.unitsPerJob:
        raise Refuse(f"Data.lumisPerFile is {data.lumisPerFile}, but a job has {data.unitsPerJob} events.")
    return data.unitsPerJob // (data.lumisPerFile or 1)


def _output(config: CrabFile, payload: Payload, name: str, user: Submitter) -> OutputRequest:
    data, general = config.data, config.general
    by_default = bool(config.job_type.psetName and config.site.storageSite and general.transferOutputs)
    kept = OutputRequest(
        transfer_outputs=general.transferOutputs,
        save_logs=general.transferLogs,
        publish=by_default if data.publication is None else data.publication,
    )
    if not config.site.storageSite:
        return kept
    from_input = (data.inputDataset or "").partition("/")[2].partition("/")[0]
    generic = "CRAB_PrivateMC" if payload.job_type == "PrivateMC" else "CRAB_UserFiles"
    tag = data.outputDatasetTag or "crab_" + name.partition("_crab_")[2].replace(":", "_")
    return replace(
        kept,
        destination=config.site.storageSite,
        lfn_base=data.outLFNDirBase or f"/store/user/{user.name}/",
        primary_dataset=data.outputPrimaryDataset or from_input or generic,
        publish_name=tag if re.search("-[0-9a-f]{32}$", tag) else f"{tag}-{outputs.NO_HASH}",
        publish_dbs_url=data.publishDBS,
    )


def _ads(config: CrabFile, mistakes: Mistakes) -> dict[str, AdValue]:
    ads = {}
    for name, value in config.ads.items():
        if all(isinstance(item, str | int | float) for item in (value if type(value) is list else [value])):
            ads[name] = value
        else:
            mistakes.add(f"Ads.{name} must be text, a number, true or false, or a list of those.")
    return ads


def _ignored_options(config: CrabFile, output: OutputRequest, prepared: Prepared) -> Iterator[str]:
    if output.publish and not prepared.can_publish:
        yield "Data.publication is ignored: this TaskWorker does not publish tasks from outside crabserver."
    if config.site.acceleratorParams and not config.site.requireAccelerator:
        yield "Site.acceleratorParams is ignored, because Site.requireAccelerator is not set."
