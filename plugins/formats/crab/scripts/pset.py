"""Loads a CMSSW configuration, and writes what jobs need of it. Arguments: a folder, then pyCfgParams."""

import os
import pickle

MYPY = False
if MYPY:
    from typing import Any, Sequence

    from plugins.formats.crab.scripts.loading import Problem, answer, load
else:
    from loading import Problem, answer, load

UNPICKLING = """\
import pickle

import FWCore.ParameterSet.Config as cms

with open("PSet.pkl", "rb") as pickled:
    process = pickle.load(pickled)
"""


def file_name(module):
    # type: (Any) -> str
    name = str(module.fileName.value())
    return os.path.basename(name[len("file:") :] if name.startswith("file:") else name)


def edm_outputs(process):
    # type: (Any) -> list[str]
    """An output module writes only if it is on an end path that is scheduled."""
    scheduled = [path.label() for path in process.schedule or ()]
    tables = [process.endpaths_()] + ([process.finalpaths_()] if hasattr(process, "finalpaths_") else [])
    running = set()
    for table in tables:
        for path in table.itervalues() if hasattr(table, "itervalues") else table.values():
            if not scheduled or path.label() in scheduled:
                running.update(path.moduleNames())
    modules = process.outputModules_().items()
    return [file_name(module) for name, module in modules if name in running and hasattr(module, "fileName")]


def threads(process):
    # type: (Any) -> int
    given = getattr(getattr(process, "options", None), "numberOfThreads", None)
    return int(given.value() or 1) if given is not None else 1


def examine(path, arguments):
    # type: (str, Sequence[str]) -> object
    folder = arguments[0]
    process = load(path, arguments[1:]).get("process")
    if process is None or getattr(process, "source", None) is None:
        raise Problem("it must make a `process` that has a `source`")
    with open(os.path.join(folder, "PSet.pkl"), "wb") as file:
        pickle.dump(process, file, protocol=0)
    for name, text in (("PSet.py", UNPICKLING), ("PSetDump.py", process.dumpPython())):
        with open(os.path.join(folder, name), "w") as written:
            written.write(text)
    histograms = process.services.get("TFileService")
    return {
        "source": str(process.source.type_()),
        "has_file_names": hasattr(process.source, "fileNames"),
        "threads": threads(process),
        "edm_outputs": edm_outputs(process),
        "tfile_outputs": [file_name(histograms)] if hasattr(histograms, "fileName") else [],
    }


if __name__ == "__main__":
    answer(examine)
