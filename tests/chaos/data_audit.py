"""Counts the inputs that are named in a task's output files, and compares that with what its user is told.

What should be there comes from the order, and never from the service.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple


class Run(NamedTuple):
    task: str
    job: str
    round: int


@dataclass(frozen=True)
class OutputFile:
    label: str
    run: Run
    inputs: list

    @classmethod
    def read(cls, path):
        first, *inputs = path.read_text().splitlines()
        label, task, job, round_ = first.split()
        return cls(label, Run(task, job, int(round_)), inputs)


def audit_data(sent, files, outputs, findings, *, completed, had_jobs):
    """`outputs` is what the client says. A task that was stopped before it had jobs has no missing list."""
    selected = set(sent.order.inputs(sent.label))
    found = Counter(name for file in files if file.label == sent.label for name in file.inputs)
    absent = selected - found.keys()

    def note(kind, names):
        if names:
            kind.append((sent.names[0], sorted(names)[:5]))

    note(findings.input_twice, [name for name, count in found.items() if count > 1])
    note(findings.foreign_data, [file.run for file in files if file.label != sent.label])
    note(findings.foreign_data, found.keys() - selected)
    if completed or outputs.complete:
        note(findings.called_whole_but_is_not, absent)
    if had_jobs:
        missing = Counter(name for part in outputs.missing for name in _names(part))
        note(findings.wrong_missing_list, (missing - Counter(absent)) + (Counter(absent) - missing))
    if not (absent or outputs.complete):
        note(findings.wrong_missing_list, [outputs.verdict])


def _names(missing):
    if missing.lumis is None:
        return [missing.file]
    lumis = (lumi for first, last in missing.lumis[1] for lumi in range(first, last + 1))
    return [f"{missing.file or 'event'} {lumi}" for lumi in lumis]  # a generated lumi has one event


def audit_storage(root, findings):
    """No folder at the storage site may hold the files of two tasks."""
    for folder in {path.parent for path in root.rglob("out_*.txt")}:
        if len(tasks := {OutputFile.read(path).run.task for path in folder.glob("out_*.txt")}) > 1:
            findings.foreign_data.append((str(folder.relative_to(root)), sorted(tasks)))
