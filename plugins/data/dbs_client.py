"""The names of datasets and DBS instances, and the calls that we make to DBS."""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, TypeVar

import msgspec

from plugins.data.web import WebService, list_items
from plugins.settings import DataSettings
from worker.api import LumiRanges, Refuse
from worker.api import lumis as lumi_sets

DATASET_NAME = re.compile(r"(/[A-Za-z0-9][A-Za-z0-9_.-]{0,254}){2}/[A-Z0-9][A-Z0-9_.-]{0,254}")
CONTAINER_NAME = re.compile(r"(\w[\w.-]{0,63}):((?!.*\.\.)/?\w[\w./#-]{0,499})", re.ASCII)
GLOBAL = "global"

_CMSWEB_PATH = re.compile(r"(?:dbs/)?prod/(\w+)(?:/dbsreader)?")


def not_a_dataset(field: str, name: str) -> Refuse:
    return Refuse(f"Data.{field} {name!r:.200} is not a dataset's name. {_advice(name)}")


def _advice(name: str) -> str:
    if "/store/" in name or name.endswith(".root"):
        return "Files go in Data.userInputFiles."
    if "*" in name:
        return "A task takes one dataset, without wildcards."
    # Strip what comes along when a name is pasted from DAS, or from a list of datasets.
    bare, _, block = re.sub(r"""^dataset\s*=|^block\s*=|[\s'",]""", "", name[:1000]).partition("#")
    *front, tier = [part for part in bare.split("/") if part] or [""]
    likely = "/".join(["", *front, tier.upper()])
    if likely == name or not DATASET_NAME.fullmatch(likely):
        return "One looks like /Muon0/Run2024C-v1/MINIAOD."
    return f"Did you mean {likely}?" + " Blocks go in Data.inputBlocks." * bool(block)


def nearest(name: str, known: Iterable[str]) -> str | None:
    by_lower_case = {other.lower(): other for other in sorted(known)}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.85)
    return by_lower_case[close[0]] if close else None


def is_in_rucio(dataset: str, instance: str) -> bool:
    """A USER dataset outside the global instance is not in Rucio. DBS gives the site of its blocks."""
    return not dataset.endswith("/USER") or instance == GLOBAL


def dbs_instance(wanted: str | None, settings: DataSettings) -> str:
    """Return the DBS instance that Data.inputDBS names. A URL is matched by its path, never by its host."""
    if not settings.dbs_instances:
        raise Refuse(
            "Data.inputDataset cannot be looked up, as this service has no DBS (the setting "
            "data.dbs_instances). List the files in Data.userInputFiles or Data.catalog."
        )
    path = _path_of(wanted or GLOBAL)
    # CRAB's client always sends cmsweb's path, even if the settings give this instance another URL.
    usual = _CMSWEB_PATH.fullmatch(path)
    for spelling in (path, usual[1]) if usual else (path,):
        for name, url in settings.dbs_instances.items():
            if spelling in (name.lower(), _path_of(url)):
                return name
    raise Refuse(
        f"Data.inputDBS {wanted or GLOBAL!r:.200} is not one of {', '.join(settings.dbs_instances)}."
    )


def _path_of(url: str) -> str:
    return re.sub("^https?://[^/]*", "", url.strip().lower()).strip("/")


Row = TypeVar("Row")
T = TypeVar("T")
_Number = Annotated[int, msgspec.Meta(ge=0, le=lumi_sets.MAX_NUMBER)]


class FileRow(msgspec.Struct, gc=False):
    logical_file_name: str
    is_file_valid: int
    event_count: int | None = None
    file_size: int | None = None


class _DatasetRow(msgspec.Struct):
    dataset_access_type: str


class _NameRow(msgspec.Struct):
    dataset: str


class _BlockRow(msgspec.Struct):
    block_name: str
    origin_site_name: str | None = None


class _SummaryRow(msgspec.Struct):
    num_lumi: int


class _LumiRow(msgspec.Struct, gc=False):
    logical_file_name: str
    run_num: _Number
    lumi_section_num: _Number


class _ParentRow(msgspec.Struct):
    logical_file_name: str
    parent_logical_file_name: str


class DbsReader:
    """Queries one DBS instance.

    It never passes `validFileOnly=1`, because DBS then also hides the valid files of an invalid dataset.
    """

    def __init__(self, web: WebService) -> None:
        self._web = web

    def access_type(self, dataset: str) -> str | None:
        """Return VALID, INVALID and so on; None if there is no such dataset."""
        rows = self._rows("datasets", _DatasetRow, dataset=dataset, detail="1", dataset_access_type="*")
        return rows[0].dataset_access_type if rows else None

    def siblings(self, dataset: str) -> list[str]:
        """Return the valid datasets that have the same primary dataset and tier."""
        _, primary, _, tier = dataset.split("/")
        return [row.dataset for row in self._rows("datasets", _NameRow, dataset=f"/{primary}/*/{tier}")]

    def blocks(self, dataset: str) -> list[str]:
        return [row.block_name for row in self._rows("blocks", _BlockRow, dataset=dataset)]

    def origins(self, block: str) -> set[str]:
        rows = self._rows("blockorigin", _BlockRow, block_name=block)
        return {name for row in rows if (name := row.origin_site_name) and name != "UNKNOWN"}

    def files(self, block: str) -> list[FileRow]:
        return self._rows("files", FileRow, block_name=block, detail="1")

    def lumi_count(self, block: str) -> int:
        return sum(row.num_lumi for row in self._rows("filesummaries", _SummaryRow, block_name=block))

    def lumis(self, block: str) -> dict[str, LumiRanges]:
        return self._read("filelumis", _LumiRow, _lumis_by_file, block_name=block)

    def parents(self, block: str) -> dict[str, tuple[str, ...]]:
        parents = defaultdict(set)
        for row in self._rows("fileparents", _ParentRow, block_name=block):
            parents[row.logical_file_name].add(row.parent_logical_file_name)
        return {name: tuple(sorted(names)) for name, names in parents.items()}

    def _rows(self, call: str, kind: type[Row], **query: str) -> list[Row]:
        return self._read(call, kind, list, **query)

    def _read(self, call: str, kind: type[Row], gather: Callable[[Iterator[Row]], T], **query: str) -> T:
        # Ask for a JSON list. With ndjson, a reply that was cut off would look like a complete shorter one.
        return self._web.get(call, query, lambda chunks: gather(list_items(chunks, kind)))


def _lumis_by_file(rows: Iterator[_LumiRow]) -> dict[str, LumiRanges]:
    numbers = defaultdict(list)
    for row in rows:
        numbers[row.logical_file_name, row.run_num].append(row.lumi_section_num)
    lumis: dict[str, LumiRanges] = {}
    for name, run in sorted(numbers):
        lumis.setdefault(name, {})[run] = lumi_sets.ranges_of(numbers[name, run])
    return lumis
