"""Checks the size of a Data.catalog file before it is decoded, since a huge one would fill the memory."""

import codecs
import re

import msgspec

from worker.api import MAX_VALUES, Refuse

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
