"""Task files: TOML, or JSON of the same shape."""

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from plugins.formats.crab_schema import CrabFile, Site
from worker.contracts.formats import TaskFile, TaskFormat
from worker.contracts.registry import SPLITTERS
from worker.errors import Refuse
from worker.model.base import replace
from worker.model.jobs import Resources
from worker.model.lumis import parse_mask, parse_run_range
from worker.model.request import (
    AdValue,
    DataRequest,
    GpuRequest,
    OutputRequest,
    Payload,
    SiteRequest,
    TaskRequest,
    task_name,
)
from worker.reading import convert, read_text
from worker.sandbox import pack_sandbox

MAX_CATALOG_MB = 500
WRAPPERS_FILES = ("job.json",)


class CrabFormat(TaskFormat):
    def recognises(self, file: TaskFile) -> bool:
        return file.path.suffix.lower() in (".toml", ".json")

    def read(self, file: TaskFile) -> TaskRequest:
        config = convert(_parse(file), CrabFile)
        job, site = config.job_type, config.site
        request_name = config.general.requestName
        if request_name is None:
            request_name = re.sub(r"[^A-Za-z0-9_-]", "_", file.path.stem)[:100]
        return TaskRequest(
            name=task_name(file.user.name, request_name, file.now),
            user=replace(file.user, group=config.user.voGroup or None, role=config.user.voRole or None),
            payload=_payload(config),
            resources=Resources(
                memory_mb=job.maxMemoryMB,
                runtime_min=job.maxJobRuntimeMin,
                cores=job.numCores,
                priority=job.priority,
            ),
            data=self._data(config, file),
            sites=SiteRequest(
                whitelist=site.whitelist,
                blacklist=site.blacklist,
                ignore_global_blacklist=site.ignoreGlobalBlacklist,
            ),
            output=_output(config, file.user.name, request_name),
            ads={name: _ad(name, value) for name, value in config.ads.items()},
            extra_jdl=config.debug.extraJDL,
            sandbox=pack_sandbox(
                _sandbox(config, file.path.parent), file.artifacts, self.settings.limits.max_sandbox_mb
            ),
            schedd=config.debug.scheddName,
            collector=config.debug.collector,
            activity=config.general.activity,
            fail_limit=config.general.failureLimit,
            warnings=("Data.publication is ignored: outputs are not published in DBS.",)
            * config.data.publication,
        )

    def _data(self, config: CrabFile, file: TaskFile) -> DataRequest:
        data, folder = config.data, file.path.parent
        mask = catalog = None
        if data.lumiMask:
            if "://" in data.lumiMask:
                raise Refuse("Data.lumiMask must be a file. Download the mask, and name the copy.")
            text = read_text(folder / data.lumiMask, "Data.lumiMask", self.settings.limits.max_task_file_mb)
            mask = parse_mask(text, "Data.lumiMask")
        if data.catalog:
            catalog = file.artifacts.put(
                read_text(folder / data.catalog, "Data.catalog", MAX_CATALOG_MB).encode()
            )
        return DataRequest(
            splitting=_one_of("Data.splitting", data.splitting, sorted(SPLITTERS.entries())),
            units_per_job=data.unitsPerJob,
            total_units=0 if data.totalUnits == -1 else data.totalUnits,
            events_per_lumi=config.job_type.eventsPerLumi,
            dataset=data.inputDataset,
            secondary_dataset=data.secondaryInputDataset,
            dbs_url=data.inputDBS,
            blocks=data.inputBlocks,
            user_files=tuple(name.strip() for name in data.userInputFiles if name.strip()),
            catalog=catalog,
            lumi_mask=mask,
            run_ranges=parse_run_range(str(data.runRange)) if data.runRange else (),
            use_parent=data.useParent,
            allow_invalid=data.allowNonValidInputDataset,
            partial_dataset=data.partialDataset,
            ignore_locality=data.ignoreLocality,
        )


def _parse(file: TaskFile) -> object:
    is_json = file.path.suffix.lower() == ".json"
    try:
        return (
            json.loads(file.text, object_pairs_hook=_without_repeats) if is_json else tomllib.loads(file.text)
        )
    except (ValueError, RecursionError) as error:
        raise Refuse(f"{file.path} is not valid {'JSON' if is_json else 'TOML'}: {error}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key} is given twice")
        f"{key}{value}".encode()  # JSON can spell half of a surrogate pair, which is no text
        table[key] = value
    return table


def _one_of(field: str, value: str, choices: list[str]) -> str:
    for choice in choices:
        if choice.lower() == value.strip().lower():
            return choice
    raise Refuse(f"{field} is {value[:60]!r}; it must be one of {', '.join(choices)}.")


def _payload(config: CrabFile) -> Payload:
    job = config.job_type
    if not job.scriptExe and not job.cmsswRelease:
        raise Refuse("JobType.scriptExe is missing: name the program that each job runs.")
    return Payload(
        job_type=_one_of("JobType.pluginName", job.pluginName, ["Analysis", "PrivateMC"]),
        script=Path(job.scriptExe).name if job.scriptExe else None,
        script_args=job.scriptArgs,
        output_files=job.outputFiles,
        release=job.cmsswRelease,
        scram_arch=job.scramArch,
        min_microarch=job.minMicroarch,
        generator=job.generator,
        one_event_mode=config.debug.oneEventMode,
        gpu=_gpu(config.site),
    )


def _gpu(site: Site) -> GpuRequest | None:
    wanted = site.acceleratorParams
    if wanted is None:
        return GpuRequest() if site.requireAccelerator else None
    if not site.requireAccelerator:
        raise Refuse("Site.acceleratorParams needs Site.requireAccelerator = true.")
    least, most = (
        None if c is None else str(c) for c in (wanted.GPUMinimumCapability, wanted.GPUMaximumCapability)
    )
    return GpuRequest(
        memory_mb=wanted.GPUMemoryMB, min_capability=least, max_capability=most, runtime=wanted.GPURuntime
    )


def _output(config: CrabFile, user: str, request_name: str) -> OutputRequest:
    data, general = config.data, config.general
    kept = OutputRequest(transfer_outputs=general.transferOutputs, save_logs=general.transferLogs)
    if not config.site.storageSite:
        return kept
    from_input = (data.inputDataset or "").partition("/")[2].partition("/")[0]
    generic = "CRAB_PrivateMC" if config.job_type.pluginName.lower() == "privatemc" else "CRAB_UserFiles"
    return replace(
        kept,
        destination=config.site.storageSite,
        lfn_base=data.outLFNDirBase or f"/store/user/{user}/",
        primary_dataset=data.outputPrimaryDataset or from_input or generic,
        publish_name=f"{data.outputDatasetTag or f'crab_{request_name}'}-{'0' * 32}",
    )


def _ad(name: str, value: Any) -> AdValue:
    if not all(
        isinstance(item, str | int | float) for item in (value if isinstance(value, list) else [value])
    ):
        raise Refuse(f"Ads.{name} must be text, a number, true or false, or a list of those.")
    checked: AdValue = value
    return checked


def _sandbox(config: CrabFile, folder: Path) -> dict[str, Path]:
    job = config.job_type
    named = [("JobType.scriptExe", job.scriptExe)] if job.scriptExe else []
    files: dict[str, Path] = {}
    for field, name in (*named, *(("JobType.inputFiles", name) for name in job.inputFiles)):
        path = folder / name
        if not name.strip() or not os.path.exists(path):
            raise Refuse(f"{field} names {name!r}, but {path} does not exist.")
        if field == "JobType.scriptExe" and not path.is_file():
            raise Refuse(f"{field} names {name!r}, which is not a file.")
        base_name = Path(os.path.abspath(path)).name
        if base_name in WRAPPERS_FILES:
            raise Refuse(
                f"{field} names {name!r}, but the job's own {base_name} would replace it. Rename it."
            )
        if not files.setdefault(base_name, path).samefile(path):
            raise Refuse(
                f"{field} names two files called {base_name}, and both would land in the job's folder."
            )
    return files
