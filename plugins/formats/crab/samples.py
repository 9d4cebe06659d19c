"""Expands a task file with `[Samples]` into the sections of one task for each sample."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from plugins.formats.crab.keys import current_name, with_keys
from worker.api import Mistakes, Refuse, quoted

MAX_SAMPLES = 1000
_SAMPLE = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,99}")
INPUT_TASK = "Data.inputTask"
REQUEST_NAME = "General.requestName"

Table = dict[str, Any]


def split_off_samples(table: Table) -> tuple[Table, Table]:
    """Return the file's own sections, and each sample's table."""
    own = {name: entries for name, entries in table.items() if name.lower() != "samples"}
    given = [entries for name, entries in table.items() if name not in own]
    if given[1:]:
        raise Refuse("Samples is given twice, in different letter case.")
    if given and not (isinstance(given[0], dict) and given[0]):
        raise Refuse("Samples needs a table for each sample, such as [Samples.dy].")
    return own, given[0] if given else {}


def check_names(samples: Mapping[str, object]) -> None:
    if len(samples) > MAX_SAMPLES:
        raise Refuse(f"The file has {len(samples)} samples, over the limit of {MAX_SAMPLES}.")
    mistakes, seen = Mistakes(), dict[str, str]()
    for name in samples:
        if not _SAMPLE.fullmatch(name):
            mistakes.add(
                f"The sample name {quoted(name, 120)} must be 1 to 100 letters, digits, '_' or '-', "
                "and cannot begin with '-'."
            )
        elif seen.setdefault(name.lower(), name) != name:
            mistakes.add(f"The samples {seen[name.lower()]} and {name} differ only in letter case.")
    mistakes.refuse()


def keys_of(sample: object) -> Table:
    """Return a sample's values by "Section.key". In JSON and Python, a key may be written so too."""
    if not isinstance(sample, dict):
        raise Refuse("It must be a table of keys, such as Data.inputDataset.")
    found: dict[str, tuple[str, object]] = {}
    for section, entries in sample.items():
        if "." not in section and not isinstance(entries, dict):
            raise Refuse(f"{section[:100]} lacks its section. Write it as in Data.inputDataset.")
        own = {section: entries} if "." in section else {f"{section}.{k}": v for k, v in entries.items()}
        for name, value in own.items():
            if (meant := current_name(*name.split(".", 1))) in found:
                raise Refuse(f"{name[:100]} is given twice, in different spellings.")
            found[meant] = name, value
    if REQUEST_NAME.lower() in found:
        raise Refuse(
            f"A sample cannot set {REQUEST_NAME}: its task is named after the file's, and the sample."
        )
    return dict(found.values())


def text_of(table: Table, name: str) -> str:
    """Return the value of "Section.key" if it is a name. Any other is reported when the keys are read."""
    sections = ((section, entries) for section, entries in table.items() if isinstance(entries, dict))
    values = (
        v
        for section, entries in sections
        for k, v in entries.items()
        if f"{section}.{k}".lower() == name.lower()
    )
    return next((str(value) for value in values if type(value) in (str, int)), "")


def with_input(table: Table, sample: str, samples_of: Callable[[str], Mapping[str, str]]) -> Table:
    """If Data.inputTask is a campaign, put the task of its sample of this name in its place."""
    typed = text_of(table, INPUT_TASK)
    if not (typed and (tasks := samples_of(typed))):
        return table
    if not (task := tasks.get(sample) or tasks.get("")):
        raise Refuse(f"{INPUT_TASK} is the campaign {typed}, which has no sample of this name.")
    return with_keys(table, {INPUT_TASK: task})
