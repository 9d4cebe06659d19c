"""`taskworker multicrab`: runs a script that was written for CRAB's Python API."""

import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

import click

STAND_INS = Path(__file__).with_name("path")
"""Only these scripts get this folder on sys.path, so other programs still import a real CRAB client."""


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def multicrab(script: str, arguments: tuple[str, ...]) -> None:
    """Run a Python script written for CRAB's API, and send its crabCommand calls to this service."""
    sys.argv = [script, *arguments]
    sys.path[:0] = [str(STAND_INS), os.path.dirname(os.path.abspath(script))]
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # as Process.terminate expects
    if multiprocessing.get_all_start_methods()[0] != "fork":
        # CMSSW's Python forks, and scripts written for it start functions that cannot be pickled.
        multiprocessing.set_start_method("fork")
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())  # the script's own fault, which only a traceback explains
        sys.exit(1)
