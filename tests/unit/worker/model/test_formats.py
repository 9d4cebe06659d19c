"""A stored format changes only together with its version."""

import hashlib
import json

import msgspec
import pytest

from worker.contracts.condor import Listing, Stats
from worker.model.base import Format, Frozen, dump, format_of, load
from worker.model.dataset import Dataset
from worker.model.events import TaskEvent
from worker.model.jobs import Node, Plan
from worker.model.record import Record, RoundCopy
from worker.model.request import TaskRequest
from worker.store.campaigns import Entry
from worker.store.schedds import Sample

STORED = (Record, TaskRequest, Node, Plan, Dataset, TaskEvent, RoundCopy, Listing, Stats, Sample, Entry)
FORMATS = {kind.__name__: format_of(kind) for kind in STORED}
SHAPES = {
    ("Record", 3): "8d61049b5bc9",
    ("TaskRequest", 3): "082eced2e428",
    ("Node", 3): "390293e5af89",
    ("Plan", 3): "7b2e98626ce0",
    ("Dataset", 3): "733cdc697697",
    ("TaskEvent", 1): "7dcea61e1ab2",
    ("TaskEvent", 2): "bd2fd477543e",
    ("Entry", 1): "445c94bed61a",
    ("RoundCopy", 2): "bc0e8973c9a5",
    ("Listing", 1): "bfb90d66abe2",
    ("Stats", 1): "f4179b3f4f45",
    ("Sample", 1): "47c06ded8a67",
}


def digest(kind):
    """Covers the fields, types and defaults of a record and of all that it holds, but no class's name."""
    schema = msgspec.json.schema(kind)

    def bare(part):
        if isinstance(part, list):
            return [bare(item) for item in part]
        if not isinstance(part, dict):
            return part
        if "$ref" in part:
            part = {**part, "$ref": schema["$defs"][part["$ref"].rpartition("/")[2]]}
        return {
            key: bare(value)
            for key, value in part.items()
            if key != "$defs" and not (key in ("title", "description") and isinstance(value, str))
        }

    return hashlib.sha256(json.dumps(bare(schema), sort_keys=True).encode()).hexdigest()[:12]


def shape(name):
    return digest(next(kind for kind in STORED if kind.__name__ == name))


@pytest.mark.parametrize("name", FORMATS)
def test_a_change_of_fields_or_defaults_needs_a_new_version(name):
    assert SHAPES.get((name, FORMATS[name].version)) == shape(name), (
        "If this version has been released, raise the class's _format, and add a line here."
    )


def test_a_class_can_be_moved_and_renamed_without_a_change_of_format():
    def record(name, module, default=0):
        inner = msgspec.defstruct(f"{name}Part", [("count", int, default)], bases=(Frozen,), module=module)
        return msgspec.defstruct(
            name, [("parts", list[inner])], bases=(Frozen,), module=module, namespace={"_format": Format(3)}
        )

    old, new = record("Old", "here"), record("New", "there")
    assert dump(old([])) == b'{"format":3,"body":{"parts":[]}}'
    assert load(dump(old([])), new) == new([])
    assert digest(old) == digest(new) != digest(record("Old", "here", default=1))


@pytest.mark.parametrize("body", [b"5", b"[]", b'{"step": 1}', b'{"failure": 1}', b'{"warnings": [1]}'])
@pytest.mark.parametrize("kind", [Record, Node])
def test_damaged_data_of_an_earlier_format_gives_the_same_error_as_any_other(kind, body):
    with pytest.raises(msgspec.DecodeError):
        load(b'{"format": 2, "body": %s}' % body, kind)
