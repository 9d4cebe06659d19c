"""Shows the poll what a stock schedd once showed. tests/stock/record.py writes the recordings."""

import json
from contextlib import contextmanager
from pathlib import Path

import classad2

from tests.histories.ads import constant
from tests.support.service import ROOT
from worker.condor.processes import CallFailed

RECORDINGS = ROOT / "tests/data/stock"
TASK, TOKEN = "260101_000000:alice_crab_recorded", "recorded"


class RecordedSchedd:
    """Stands in for the gateway's helpers. HTCondor's own library evaluates the constraints."""

    def __init__(self, version, story):
        self.folder = RECORDINGS / version / story
        self.moments = json.loads((self.folder / "ads.json").read_text())["moments"]
        self.now = next(iter(self.moments.values()))
        [self.dag] = (ad for ad in self.now["queue"] if ad["CRAB_DAGType"] == "BASE")

    @contextmanager
    def borrowed(self):
        yield self

    def call(self, name, arguments, _deadline_s):
        return getattr(self, f"on_{name}")(*arguments[1:])

    def on_query(self, constraint, projection):
        return [_shown(ad, projection) for ad in self.now["queue"] if _matches(ad, constraint)]

    def on_history(self, constraint, projection, _older):
        """The pool was new, so its history has no ad that is older than the task."""
        return [_shown(ad, projection) for ad in self.now["history"] if _matches(ad, constraint)], False

    def on_edit(self, constraint, attribute, value):
        for ad in self.now["queue"]:
            if _matches(ad, constraint):
                ad[attribute] = constant(value)

    def on_fetch(self, _constraint, files, folder):
        for name in (Path(file).name for file in constant(files).split(",")):
            if name in self.now["lengths"]:
                Path(folder, name).write_bytes((self.folder / name).read_bytes()[: self.now["lengths"][name]])
            elif name in self.now["exit_codes"]:
                Path(folder, name).write_text(json.dumps({"exit_code": self.now["exit_codes"][name]}))
            else:
                raise CallFailed(f"reading from file {name}: (errno 2) No such file or directory")


def _matches(ad, constraint):
    return classad2.ExprTree(constraint).eval(classad2.ClassAd(ad)) is True


def _shown(ad, projection):
    return {name: ad[name] for name in projection if name in ad}
