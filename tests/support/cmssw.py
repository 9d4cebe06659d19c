"""Stand-ins for scram, cmsRun and the tools that edit a configuration, which is a pickled dict here."""

import pickle

SETUP = """
[ $# = 0 ] || echo "the setup script was given arguments" >&2
export CMS_PATH=${BASH_SOURCE%/*}
export SCRAM_ARCH=site_default PATH=$CMS_PATH/common:$PATH
"""

SCRAM = """#!/bin/bash
case "$1" in
  project)
    [ -d "$CMS_PATH/$SCRAM_ARCH/$3" ] || { echo "ERROR: Unable to find release area for $3"; exit 1; }
    mkdir -p "$3/lib" && ln -s "$CMS_PATH/common/scramv1" "$3/lib/libUser.so" ;;
  runtime)
    echo "export CMSSW_BASE='$PWD' USER_LIBRARY='$(head -1 lib/libUser.so)';"
    echo "export PATH='$CMS_PATH/$SCRAM_ARCH/${PWD##*/}':\\$PATH;" ;;
esac
"""

TOOL = """#!/usr/bin/env python3
import argparse, json, os, pickle, sys

class Types:
    untracked = property(lambda self: self)
    def __getattr__(self, kind):
        return lambda value, **more: [kind, value]

parser = argparse.ArgumentParser()
for option in ("--input_pkl", "--output_pkl", "--json", "--seeding"):
    parser.add_argument(option)
parser.add_argument("--create_untracked_psets", action="store_true")
options = parser.parse_args()
process = pickle.load(open(options.input_pkl, "rb"))
process.setdefault("tools", []).append(os.path.basename(sys.argv[0]))
for name, value in json.load(open(options.json)).items() if options.json else ():
    process[name] = eval(value.replace("customTypeCms", "cms", 1), {"cms": Types()})
pickle.dump(process, open(options.output_pkl, "wb"))
"""

CMSRUN = """#!/usr/bin/env python3
import json, os, pickle, sys

assert sys.argv[1] == "-j" and os.path.exists(sys.argv[3])
process = pickle.load(open("PSet.pkl", "rb"))
print("Begin processing")
report = process.pop("report")
if report is not None:
    open(sys.argv[2], "wb").write(report)
json.dump({**process, "environment": dict(os.environ)}, open("out.root", "w"))
sys.exit(process["status"])
"""

# Shows the history that the test has put among the job's files.
PROVENANCE = """#!/bin/bash
[ -f "${1#file:}" ] && cat history.txt
"""

TOOLS = ("edm_pset_tweak", "cmssw_handle_random_seeds", "cmssw_handle_nEvents", "cmssw_enable_lazy_download")
EMPTY_REPORT = b"<FrameworkJobReport>\n</FrameworkJobReport>\n"


def install_release(root, release, arch):
    """Return the setup script. The folder may have another path where the job runs."""
    programs = {
        "cmsset_default.sh": SETUP,
        "common/scramv1": SCRAM,
        f"{arch}/{release}/cmsRun": CMSRUN,
        f"{arch}/{release}/edmProvDump": PROVENANCE,
        **{f"{arch}/{release}/{tool}.py": TOOL for tool in TOOLS},
    }
    for name, text in programs.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755)
    return root / "cmsset_default.sh"


def configuration(report=EMPTY_REPORT, status=0):
    """Sandbox files that make cmsRun write this report, and its whole configuration as out.root."""
    return {"PSet.py": "# loads PSet.pkl\n", "PSet.pkl": pickle.dumps({"report": report, "status": status})}
