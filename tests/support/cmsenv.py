"""A user's CMSSW area, with a stand-in for FWCore.ParameterSet that Python 2.7 and 3 both run."""

import os
import sys

LANGUAGE = """
import sys

untracked = sys.modules[__name__]

class string(object):
    def __init__(self, held):
        self.held = held
    def value(self):
        return self.held

uint32 = string

class PSet(object):
    def __init__(self, kind=None, **parameters):
        vars(self).update(parameters, kind=kind)
    def type_(self):
        return self.kind

class OutputModule(PSet):
    pass

Source = PSet

class Service(PSet):
    pass

class EndPath(object):
    def __init__(self, *modules):
        self.modules = modules
    def label(self):
        return self.name
    def moduleNames(self):
        return set(module.name for module in self.modules)

class Process(PSet):
    schedule = None
    def __setattr__(self, name, value):
        vars(self)[name] = value
        if hasattr(value, "__dict__"):
            value.name = name
    def of(self, kind):
        return dict((name, value) for name, value in vars(self).items() if isinstance(value, kind))
    def outputModules_(self):
        return self.of(OutputModule)
    def endpaths_(self):
        return self.of(EndPath)
    services = property(lambda self: self.of(Service))
    def dumpPython(self):
        return "# " + " ".join(sorted(vars(self)))
"""


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def cmsenv(root, release="CMSSW_14_0_7", arch="el8_amd64_gcc12", python=sys.executable):
    """Return the variables that `cmsenv` sets. The release's Python is called as in that series."""
    package = "release/FWCore/ParameterSet"
    modules = {
        "release/FWCore/__init__.py": "",
        f"{package}/__init__.py": "",
        f"{package}/Config.py": LANGUAGE,
    }
    write_files(root, modules)
    (root / release / "src").mkdir(parents=True)
    (root / "bin").mkdir()
    (root / "bin" / ("python3" if int(release.split("_")[1]) >= 12 else "python")).symlink_to(python)
    return {
        "CMSSW_BASE": str(root / release),
        "CMSSW_VERSION": release,
        "SCRAM_ARCH": arch,
        "SCRAM_MIN_SUPPORTED_MICROARCH": "x86-64-v2",
        "PYTHONPATH": str(root / "release"),
        "PATH": f"{root / 'bin'}:{os.environ['PATH']}",
    }
