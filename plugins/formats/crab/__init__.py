"""Task files: crabConfig.py, or TOML or JSON of the same shape."""

import json
import re
import tempfile
import tomllib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from plugins.formats import sources_of
from plugins.formats.crab import inputs, samples
from plugins.formats.crab.cmssw import load_pset, run_configuration
from plugins.formats.crab.keys import read_keys, with_keys, with_overrides
from plugins.formats.crab.request import Prepared, request_of
from plugins.formats.crab.schema import CrabFile
from worker.api import (
    Label,
    LumiRanges,
    Mistakes,
    Refuse,
    Settings,
    TaskFile,
    TaskFormat,
    TaskRequest,
    admitted,
    check_json,
    check_toml,
    chosen_splitter,
    pack_sandbox,
    replace,
    task_name,
)


class CrabFormat(TaskFormat):
    last_resort = True  # It accepts any JSON file, so the other formats are asked first.
    takes_overrides = True

    def recognises(self, file: TaskFile) -> bool:
        return file.path.suffix.lower() in (".py", ".toml", ".json")

    def read(self, file: TaskFile) -> TaskRequest:
        if not (read := self.samples(file).get("")):
            raise Refuse(f"{file.path} is a campaign, and this command takes a single task.")
        return read()

    def samples(self, file: TaskFile) -> Mapping[str, Callable[[], TaskRequest]]:
        if file.path.suffix.lower() == ".py":
            table = run_configuration(file, self.settings)
            # CRAB looks for files in the current folder. We also look beside the task file.
            folders = inputs.Folders((Path(), file.path.parent))
        else:
            # A path in an override on the command line is relative to the current folder.
            typed = (Path(),) if file.overrides else ()
            table, folders = _parse(file), inputs.Folders((file.path.parent, *typed))
        if not isinstance(table, dict):
            raise Refuse("Expected a table of sections, such as General and JobType.")
        own, given = samples.split_off_samples(table)
        source = samples.text_of(with_overrides(own, file.overrides), samples.INPUT_TASK)
        of_source: samples.Table = {name: {} for name in (file.samples_of(source) if source else ()) if name}
        given = of_source | given
        samples.check_names(given)
        reader = _Reader(file, folders, self.settings, source.rpartition("/")[2] if of_source else "")
        return {name: partial(reader.read, own, name, keys) for name, keys in (given or {"": {}}).items()}


class _Reader:
    """Reads the tasks of one file. A mask or a sandbox that samples share is read or packed once."""

    def __init__(
        self, file: TaskFile, folders: inputs.Folders, settings: Settings, input_campaign: str
    ) -> None:
        self._file, self._folders, self.settings = file, folders, settings
        self._input_campaign = input_campaign
        self._masks: dict[str | None, LumiRanges | None] = {}
        self._packed: dict[object, Prepared] = {}

    def read(self, own: samples.Table, sample: str, keys: object) -> TaskRequest:
        file, mistakes = self._file, Mistakes()
        table = with_overrides(with_keys(own, samples.keys_of(keys)), file.overrides)
        table = samples.with_input(table, sample, file.samples_of)
        config, warnings = read_keys(table, self._folders, mistakes)
        prepared = self._prepare(config, mistakes)
        prepared = replace(prepared, warnings=(*warnings, *prepared.warnings))
        if self.settings.uses_existing_pool:
            prepared = replace(prepared, runtime_min=self.settings.limits.max_runtime_min)
        stem = config.general.requestName or _stem(file)
        name = task_name(file.user.name, _stem(file), file.now)
        with mistakes.noted():
            name = task_name(file.user.name, stem, file.now)
            name = task_name(file.user.name, f"{stem}_{sample}", file.now) if sample else name
        request = request_of(config, name, file.user, prepared, mistakes)
        if config.data.publication and not self.settings.is_personal:
            mistakes.add(
                "Data.publication is true, but only tasks from crabserver are published. "
                "Set it to false, or submit the task with `crab submit`."
            )
        # Submission checks these again. Checking them here reports all mistakes at once.
        with mistakes.noted():
            chosen_splitter(request)
        with mistakes.noted():
            admitted(request, self.settings)
        mistakes.refuse()
        label = Label(campaign=stem, sample=sample, input_campaign=self._input_campaign)
        return replace(request, label=label) if sample else request

    def _prepare(self, config: CrabFile, mistakes: Mistakes) -> Prepared:
        """Read the files that the task names and pack its sandbox, as CRAB's client does."""
        job, mask, catalog = config.job_type, config.data.lumiMask, None
        with mistakes.noted():
            if mask not in self._masks:
                self._masks[mask] = inputs.lumi_mask(
                    config, self._folders, self.settings.limits.max_task_file_mb
                )
        with mistakes.noted(about="catalog"):
            catalog = inputs.catalog(config, self._folders, self._file.artifacts)
        others = replace(job, scriptArgs=(), maxMemoryMB=1, maxJobRuntimeMin=None, maxDiskMB=None, priority=0)
        others = replace(others, jobsPerSlot=1)
        key = (
            others if job.psetName else replace(others, outputFiles=(), numCores=1),
            config.general.transferOutputs,
        )
        prepared = self._packed.get(key) or self._pack(config, mistakes)
        if prepared.sandbox:
            self._packed[key] = prepared
        return replace(prepared, lumi_mask=self._masks.get(mask), catalog=catalog)

    def _pack(self, config: CrabFile, mistakes: Mistakes) -> Prepared:
        job, limits, file, folders = config.job_type, self.settings.limits, self._file, self._folders
        prepared = Prepared(release=job.cmsswRelease, scram_arch=job.scramArch, microarch=job.minMicroarch)
        named = inputs.named_files(config, folders, mistakes)
        with tempfile.TemporaryDirectory(prefix="taskworker-") as scratch, mistakes.noted():
            area: dict[str, Path] = {}
            if job.psetName:
                prepared, area = load_pset(config, file, folders, prepared, Path(scratch), self.settings)
            if not mistakes:
                symlinks = [name for name in area if name.endswith("/venv")]
                sandbox = pack_sandbox(
                    named | area,
                    file.artifacts,
                    limits.max_sandbox_mb,
                    tight=bool(area),
                    keep_symlinks_in=symlinks,
                    limits=limits,
                )
                pset = folders.find(job.psetName) if job.psetName else None
                own = {
                    name: path for name, path in (named | area).items() if not path.is_relative_to(scratch)
                }
                prepared = replace(
                    prepared,
                    sandbox=sandbox,
                    sandbox_sources=sources_of(own, symlinks, [pset] if pset else []),
                    warnings=(*prepared.warnings, *inputs.clashes(named, area, pset)),
                )
        return prepared


def _stem(file: TaskFile) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", file.path.stem)[:100]


def _parse(file: TaskFile) -> object:
    if not file.text.strip():
        raise Refuse(f"{file.path} is empty.")
    is_json = file.path.suffix.lower() == ".json"
    (check_json if is_json else check_toml)(file.text, str(file.path))
    try:
        return (
            json.loads(file.text, object_pairs_hook=_without_repeats) if is_json else tomllib.loads(file.text)
        )
    except (ValueError, RecursionError) as error:
        hint = " It has no-break spaces: type plain ones." * ("\N{NO-BREAK SPACE}" in file.text)
        raise Refuse(f"{file.path} is not valid {'JSON' if is_json else 'TOML'}: {error}.{hint}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key[:100]} is given twice")
        _check_text([key, value])
        table[key] = value
    return table


def _check_text(items: list[Any]) -> None:
    """Raise ValueError for half of a surrogate pair, which JSON can spell but UTF-8 cannot encode.

    Nested objects have been checked already.
    """
    for item in items:
        if isinstance(item, str):
            item.encode()
        elif isinstance(item, list):
            _check_text(item)
