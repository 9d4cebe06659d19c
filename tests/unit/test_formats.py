"""A stored format changes only together with its version."""

import hashlib
import json
from pkgutil import resolve_name

import msgspec
import pytest

from worker.model.formats import FORMATS

SHAPES = {
    ("Record", 3): "92db7ddebc50",
    ("TaskRequest", 3): "710ee8d4aae6",
    ("Node", 3): "1afb9c2a20ba",
    ("Plan", 3): "7f08f08f01f1",
    ("Dataset", 3): "81edaf451284",
    ("TaskEvent", 1): "f89fb1fe424c",
    ("RoundCopy", 2): "611d45994d3d",
    ("Listing", 1): "a67093cd37ee",
    ("Stats", 1): "da1ec2f0579c",
    ("Sample", 1): "5eba8fbaf591",
}


def without_descriptions(schema):
    if not isinstance(schema, dict):
        return schema
    return {
        key: without_descriptions(value)
        for key, value in schema.items()
        if not (key == "description" and isinstance(value, str))
    }


def shape(name):
    """A digest of the fields, types and defaults of a record and of all that it holds."""
    schema = without_descriptions(msgspec.json.schema(resolve_name(name)))
    return hashlib.sha256(json.dumps(schema, sort_keys=True).encode()).hexdigest()[:12]


@pytest.mark.parametrize("name", FORMATS)
def test_a_change_of_fields_or_defaults_needs_a_new_version(name):
    version = FORMATS[name].version
    assert SHAPES.get((name.rpartition(".")[2], version)) == shape(name), (
        "If this version has been released, raise it in worker/model/formats.py, and add a line here."
    )
