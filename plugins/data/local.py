"""The data catalogues that need no server: the JSON file in Data.catalog, and Data.userInputFiles."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec

from plugins.data.selection import (
    chosen_blocks,
    chosen_files,
    files_without_lumis,
    files_without_parents,
    in_blocks,
    refuse_options,
    user_file_names,
    without_dataset,
)
from worker.api import (
    MAX_VALUES,
    Artifacts,
    DataCatalog,
    DataFile,
    DataRequest,
    Dataset,
    Found,
    Refuse,
    convert,
    file_names,
    in_bulk,
    quoted,
    some_of,
)
from worker.api import Name as SiteName
from worker.api import lumis as lumi_sets

MAX_FILES = 1_000_000
_CHUNK = 1 << 20
_FILES = re.compile(rb'"files"\s*:\s*\[')


class _Skipped(msgspec.Struct, gc=False):
    """Decodes any JSON object and keeps nothing of it, so that objects can be counted cheaply."""


class _SkippedFiles(msgspec.Struct):
    files: list[_Skipped]


class _RawFiles(msgspec.Struct):
    files: list[msgspec.Raw]


def check_catalog(content: bytes) -> None:
    """Refuse a catalogue that would fill the memory, before it is decoded."""
    if (first := _FILES.search(content)) and _FILES.search(content, first.end()):
        raise Refuse('Data.catalog has two lists of "files", of which one would be lost. Join them.')
    if content.count(b",") < MAX_FILES:
        return
    too_many = Refuse(f"Data.catalog is over the limit of {MAX_FILES} files. Divide it among several tasks.")
    if content.count(b"{") > 2 * MAX_FILES + 1:  # each file is one JSON object, and its lumis are another
        raise too_many
    text = memoryview(content)[len(codecs.BOM_UTF8) * content.startswith(codecs.BOM_UTF8) :]
    try:
        skipped = msgspec.json.decode(text, type=list[_Skipped] | _SkippedFiles)
    except (ValueError, RecursionError) as error:
        raise Refuse(
            f"Data.catalog cannot be read: {error}. It is a JSON list with a table for each file."
        ) from None
    if len(skipped if isinstance(skipped, list) else skipped.files) > MAX_FILES:
        raise too_many
    listed = msgspec.json.decode(text, type=list[msgspec.Raw] | _RawFiles)
    for number, entry in enumerate(listed if isinstance(listed, list) else listed.files, 1):
        if len(entry) > MAX_VALUES and _commas(memoryview(entry)) > MAX_VALUES:
            raise Refuse(f"Data.catalog, file {number}: it is over the limit of {MAX_VALUES} values.")


def _commas(text: memoryview) -> int:
    return sum(bytes(text[at : at + _CHUNK]).count(b",") for at in range(0, len(text), _CHUNK))


_Number = Annotated[int, msgspec.Meta(ge=0, le=lumi_sets.MAX_NUMBER)]
_Amount = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Name = Annotated[str, msgspec.Meta(min_length=1)]
_EXAMPLE = '[{"lfn": "/store/a.root", "events": 300, "lumis": {"380001": [1, 2, 3]}}]'


class Entry(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    lfn: _Name
    block: str = ""
    events: _Amount | msgspec.UnsetType = msgspec.UNSET
    size: _Amount = 0
    sites: list[SiteName] | None = None
    lumis: dict[_Number, list[_Number]] = {}
    parents: tuple[_Name, ...] = ()


class _Wrapped(msgspec.Struct):
    files: list[msgspec.Raw]


_ENTRY = msgspec.json.Decoder(Entry)


class LocalCatalog(DataCatalog):
    def discover(self, data: DataRequest, artifacts: Artifacts) -> Found:
        refuse_options("Data.catalog", secondaryInputDataset=data.secondary_dataset)
        assert data.catalog
        files, empty = read_catalog(artifacts.get(data.catalog), with_parents=data.use_parent)
        blocks = set(chosen_blocks(data, (file.block for file in files)))
        listed = files if data.user_files else [file for file in files if file.block in blocks]
        found = in_blocks(chosen_files(data, listed), blocks)
        files = found.dataset.files
        _check_dataset(data.dataset, {file.block for file in files})
        unusable = files_without_lumis(data, files, empty) | (
            files_without_parents(files) if data.use_parent else {}
        )
        return Found(found.dataset, found.warnings, unusable)


def _check_dataset(dataset: str | None, blocks: set[str]) -> None:
    """Refuse files of other datasets than inputDataset, because the outputs are named after that one."""
    named = {block.partition("#")[0] for block in blocks if block.startswith("/") and "#" in block}
    if dataset and (others := named - {dataset.rpartition(":")[2]}):
        raise Refuse(
            f"Data.inputDataset is {dataset}, but Data.catalog gives the task files of {some_of(others, 3)}. "
            "Remove one of the two keys, or choose the dataset's blocks with Data.inputBlocks."
        )


def read_catalog(content: bytes, *, with_parents: bool = False) -> tuple[list[DataFile], set[str]]:
    """Return the files, and the names of those for which the catalogue gives 0 events.

    Entries are decoded one by one, so that only one file's lumis are ever held as single numbers.
    """
    check_catalog(content)
    content = content.removeprefix(codecs.BOM_UTF8)
    try:
        listed = msgspec.json.decode(content, type=list[msgspec.Raw] | _Wrapped)
    except (ValueError, RecursionError) as error:
        problem = re.sub(r"byte (\d+)", lambda at: _line_of(content, int(at[1])), str(error))
        raise Refuse(f"Data.catalog cannot be read: {problem}. It is a JSON list like {_EXAMPLE}.") from None
    entries = listed.files if isinstance(listed, _Wrapped) else listed
    empty = set()

    def decoded() -> Iterator[Entry]:
        for number, text in enumerate(entries, 1):
            if (entry := _entry(text, number)).events == 0:
                empty.add(entry.lfn)
            yield entry

    files = as_files(decoded(), with_parents)
    if not files:
        raise Refuse("Data.catalog lists no files.", "no_jobs")
    if repeated := file_names.each_once((file.lfn for file in files), "Data.catalog")[1]:
        raise Refuse(f"Data.catalog lists files more than once: {some_of(repeated, 3)}.")
    return files, empty


def _line_of(content: bytes, offset: int) -> str:
    line = content.count(b"\n", 0, offset) + 1
    return f"line {line}"


@in_bulk()
def as_files(entries: Iterable[Entry], with_parents: bool = False) -> list[DataFile]:
    files = []
    for entry in entries:
        lumis = {}
        for run in sorted(entry.lumis):
            if ranges := lumi_sets.ranges_of(entry.lumis[run]):
                lumis[run] = ranges
        files.append(
            DataFile(
                lfn=entry.lfn,
                block=entry.block,
                events=entry.events or 0,
                size=entry.size,
                sites=None if entry.sites is None else tuple(sorted(set(entry.sites))),
                lumis=lumis,
                parents=tuple(dict.fromkeys(entry.parents)) if with_parents else (),
            )
        )
    return files


def _entry(text: msgspec.Raw, number: int) -> Entry:
    try:
        try:
            entry = _ENTRY.decode(text)
        except msgspec.ValidationError:
            # `convert` is slower, but accepts keys in any letter case and gives errors that users can read.
            entry = convert(_respelt(msgspec.json.decode(text)), Entry)
        if _may_repeat_a_key(bytes(text), entry):
            json.loads(bytes(text), object_pairs_hook=_refuse_repeats)
        for name in (entry.lfn, *entry.parents):
            if fault := file_names.fault_of(name):
                raise Refuse(f"{quoted(name, 200)} {fault}.")
    except (Refuse, ValueError, RecursionError) as error:
        raise Refuse(f"Data.catalog, file {number}: {error}") from None
    return entry


def _may_repeat_a_key(text: bytes, entry: Entry) -> bool:
    """Return whether the text has more colons than the entry has keys.

    That may mean a repeated key, of which msgspec silently keeps the last value.
    """
    optional = (
        entry.block,
        entry.events is not msgspec.UNSET,
        entry.size,
        entry.sites,
        entry.lumis,
        entry.parents,
    )
    return text.count(b":") > 1 + sum(map(bool, optional)) + len(entry.lumis) + entry.lfn.count(":")


def _refuse_repeats(pairs: list[tuple[str, object]]) -> None:
    seen = set()
    for key, _ in pairs:
        if (meant := _as_numbers(key)) in seen:
            raise Refuse(f"the key {meant} is given twice.")
        seen.add(meant)


def _respelt(entry: object) -> object:
    if not isinstance(entry, dict):
        return entry
    numeric = ("events", "size", "lumis")
    return {key: _as_numbers(value) if key.lower() in numeric else value for key, value in entry.items()}


def _as_numbers(value: object) -> object:
    """Read "7" and 7.0 as 7."""
    if isinstance(value, dict):
        return {_as_numbers(run): _as_numbers(lumis) for run, lumis in value.items()}
    if isinstance(value, list):
        return [_as_numbers(item) for item in value]
    if (isinstance(value, str) and value.strip().isdecimal()) or (
        isinstance(value, float) and value.is_integer()
    ):
        return int(value)
    return value


class UserFiles(DataCatalog):
    """Passes the names in Data.userInputFiles to the jobs. It does not check that the files exist."""

    def discover(self, data: DataRequest, artifacts: Artifacts) -> Found:
        names, warnings = user_file_names(data)
        warnings += without_dataset(data, self.settings)
        files = [DataFile(lfn=name) for name in names]
        return Found(Dataset(files=files, lumis_known=False, in_given_order=True), warnings)
