"""Task files: crabConfig.py, or TOML or JSON of the same shape."""

import json
import re
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from plugins.formats import sources_of
from plugins.formats.crab import inputs
from plugins.formats.crab.cmssw import load_pset, run_configuration
from plugins.formats.crab.keys import read_keys, with_overrides
from plugins.formats.crab.request import Prepared, request_of
from plugins.formats.crab.schema import CrabFile
from worker.api import (
    Mistakes,
    Refuse,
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
        if file.path.suffix.lower() == ".py":
            table = run_configuration(file, self.settings)
            # CRAB looks for files in the current folder. We also look beside the task file.
            folders = inputs.Folders((Path(), file.path.parent))
        else:
            # A path in an override on the command line is relative to the current folder.
            typed = (Path(),) if file.overrides else ()
            table, folders = _parse(file), inputs.Folders((file.path.parent, *typed))
        mistakes = Mistakes()
        config, warnings = read_keys(with_overrides(table, file.overrides), folders, mistakes)
        prepared = self._prepare(config, file, folders, mistakes)
        prepared = replace(prepared, warnings=(*warnings, *prepared.warnings))
        if self.settings.uses_existing_pool:
            prepared = replace(prepared, runtime_min=self.settings.limits.max_runtime_min)
        request = request_of(config, _name(config, file, mistakes), file.user, prepared, mistakes)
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
        return request

    def _prepare(
        self, config: CrabFile, file: TaskFile, folders: inputs.Folders, mistakes: Mistakes
    ) -> Prepared:
        """Read the files that the task names and pack its sandbox, as CRAB's client does."""
        job, limits = config.job_type, self.settings.limits
        prepared = Prepared(release=job.cmsswRelease, scram_arch=job.scramArch, microarch=job.minMicroarch)
        with mistakes.noted():
            prepared = replace(prepared, lumi_mask=inputs.lumi_mask(config, folders, limits.max_task_file_mb))
        with mistakes.noted(about="catalog"):
            prepared = replace(prepared, catalog=inputs.catalog(config, folders, file.artifacts))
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


def _name(config: CrabFile, file: TaskFile, mistakes: Mistakes) -> str:
    with mistakes.noted():
        if config.general.requestName:
            return task_name(file.user.name, config.general.requestName, file.now)
    return task_name(file.user.name, re.sub(r"[^A-Za-z0-9_-]", "_", file.path.stem)[:100], file.now)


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
