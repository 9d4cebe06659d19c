"""Passes each case of a vector file through the product, and prints one JSON line for it."""

import argparse
import json
from importlib import import_module
from pathlib import Path

parser = argparse.ArgumentParser(prog="python -m tests.vectors", description=__doc__)
parser.add_argument("kind", choices=["splitting", "parametric", "matching"])
parser.add_argument("file", type=Path, help="one JSON case per line")
arguments = parser.parse_args()

result = import_module(f"tests.vectors.{arguments.kind}").result
with arguments.file.open(encoding="utf-8-sig") as lines:
    for case in (json.loads(line) for line in lines if line.strip()):
        print(json.dumps({"name": case["name"], "result": result(case)}))
