"""`taskworker multicrab`: runs a script that was written for CRAB's Python API."""

import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

import click

STAND_INS = Path(__file__).with_name("path")
"""On the path of such a script alone, so that an installed CRAB client stays what others import."""


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def multicrab(script: str, arguments: tuple[str, ...]) -> None:
    """Run a Python script whose calls of crabCommand come to this service."""
    sys.argv = [script, *arguments]
    sys.path[:0] = [str(STAND_INS), os.path.dirname(os.path.abspath(script))]
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # as Process.terminate expects
    if multiprocessing.get_all_start_methods()[0] != "fork":
        # Scripts start functions that only a fork can find, as the Python of CMSSW lets them.
        multiprocessing.set_start_method("fork")
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())  # the script's own fault, which only a traceback explains
        sys.exit(1)
