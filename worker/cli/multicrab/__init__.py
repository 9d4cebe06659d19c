"""`taskworker multicrab`: runs a script that was written for CRAB's Python API."""

import multiprocessing
import os
import re
import runpy
import signal
import sys
from pathlib import Path

import click

from worker.cli.common import note

STAND_INS = Path(__file__).with_name("path")
"""Only these scripts and their children get this folder, so other programs still import a real client."""
_PYTHON_2 = re.compile(
    r"^TabError|^SyntaxError: (Missing parenth|multiple exception|leading zeros)"
    r"|No module named '(httplib|urllib2|commands|ConfigParser|cPickle|StringIO|sets)'"
    r"|'(xrange|raw_input|basestring|unicode|execfile)' is not defined|attribute '(iteritems|has_key)'"
)


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def multicrab(script: str, arguments: tuple[str, ...]) -> None:
    """Run a Python script written for CRAB's API, and send its crabCommand calls to this service."""
    from worker.cli.multicrab.calls import install_stand_ins

    path = os.path.abspath(script)
    sys.argv = [script, *arguments]
    sys.path[:0] = [str(STAND_INS), os.path.dirname(os.path.realpath(path))]
    # CRAB's client can submit only once in a process, so scripts start a new Python for each task.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(STAND_INS), os.environ.get("PYTHONPATH"))))
    install_stand_ins()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # as Process.terminate expects
    if multiprocessing.get_all_start_methods()[0] != "fork":
        # CMSSW's Python forks, and scripts written for it start functions that cannot be pickled.
        multiprocessing.set_start_method("fork")
    try:
        runpy.run_path(path, run_name="__main__")
    except Exception as error:
        sys.excepthook(*sys.exc_info())  # the script's own fault, which only a traceback explains
        if _PYTHON_2.search(f"{type(error).__name__}: {error}"):
            note("taskworker: The line above is Python 2. This command runs only Python 3.")
        sys.exit(1)
