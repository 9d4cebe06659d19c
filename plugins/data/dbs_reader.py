"""The calls that we make to a DBS reader."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Annotated, TypeVar

import msgspec

from plugins.data.web import WebService, list_items
from worker.api import LumiRanges
from worker.api import lumis as lumi_sets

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
