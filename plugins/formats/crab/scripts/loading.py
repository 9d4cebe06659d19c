"""Shared by both scripts. Each is run as: SCRIPT <answer file> <user's file> [arguments]"""

import json
import os
import re
import sys
import traceback
import types

MYPY = False
if MYPY:
    from typing import Any, Callable, Sequence

PYTHON_2 = "Missing parenth|parenthesized|tabs|unindent|leading zeros"
HERE = os.path.dirname(os.path.abspath(__file__))


class Problem(Exception):
    """An error whose message is shown to the user as it is."""


def load(path, arguments):
    # type: (str, Sequence[str]) -> dict[str, Any]
    """Run the file as a module, so that a block under `if __name__ == "__main__"` does not run."""
    # Move our modules out of the way, because the user may have modules with the same names.
    sys.modules["_taskworker_loading"] = sys.modules.pop(__name__)
    others = [folder for folder in sys.path if os.path.realpath(folder) != os.path.realpath(HERE)]
    sys.path[:] = others + [os.getcwd(), os.path.dirname(path)]
    sys.argv = [path] + list(arguments)
    module = types.ModuleType(os.path.splitext(os.path.basename(path))[0])
    module.__file__ = path
    sys.modules.setdefault(module.__name__, module)
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), vars(module))
    return dict(vars(module))


def answer(work):
    # type: (Callable[[str, Sequence[str]], object]) -> None
    """Write the result of `work`, or its error, to the answer file as JSON."""
    destination, path, arguments = sys.argv[1], sys.argv[2], sys.argv[3:]
    try:
        text = json.dumps({"result": work(path, arguments)})
    except (Exception, SystemExit) as error:
        missing = error.filename if isinstance(error, EnvironmentError) else None
        missing = str(missing) if missing and not os.path.exists(str(missing)) else None
        text = json.dumps({"error": _explained(path, error), "missing": missing})
    with open(destination, "w") as file:
        file.write(text)


def _explained(path, error):
    # type: (str, BaseException) -> str
    frames = [tuple(frame) for frame in traceback.extract_tb(sys.exc_info()[2])]
    place = "".join([", line %s" % frame[1] for frame in frames if frame[0] == path][-1:])
    if isinstance(error, SyntaxError) and error.filename == path:
        place, what = ", line %s" % error.lineno, "SyntaxError: %s" % error.msg.split(". ")[0]
    elif isinstance(error, SystemExit):
        what = str(error.code) if isinstance(error.code, Problem) else "it exits with %r" % (error.code,)
    elif isinstance(error, Problem):
        what = str(error)
    else:
        what = "%s: %s" % (type(error).__name__, error)
    if isinstance(error, ImportError) and "FWCore" in what and "CMSSW_BASE" not in os.environ:
        what += ". It needs CMSSW: run `cmsenv` in your release area first"
    if isinstance(error, SyntaxError) and re.search(PYTHON_2, what) and "CMSSW_BASE" not in os.environ:
        what += ". If it is written for Python 2, run `cmsenv` in its release first"
    return "%s%s: %s." % (path, place, what.rstrip("."))
