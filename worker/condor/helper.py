"""The process in which HTCondor's bindings run. They block with the GIL held, so only a kill stops them."""

from __future__ import annotations

import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import classad2
import htcondor2

if TYPE_CHECKING:  # a worker starts many helpers, so they import nothing of ours
    from worker.model.ads import Ad

QUICK_S = 2
FETCH_TRIES = 10
NO_HISTORY = "history has been disabled|undefined in remote configuration|parse errors in history"
"""The errors of a schedd that keeps no history or a damaged one. Asking again would not help."""

_unspooled: dict[int, Any] = {}


def _schedd(location: Ad) -> Any:
    return htcondor2.Schedd(classad2.ClassAd(location))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, classad2.Value):
        return None
    return value if isinstance(value, str | int | float) else repr(value)


def _evaluated(ad: Any, projection: list[str]) -> Ad:
    return {name: _plain(ad.eval(name)) for name in projection or ad if name in ad}


def query(location: Ad, constraint: str, projection: list[str]) -> list[Ad]:
    return [_evaluated(ad, projection) for ad in _schedd(location).query(constraint, projection)]


def history(location: Ad, constraint: str, projection: list[str], older: str) -> tuple[list[Ad], bool]:
    """Return the ads that were written after the last one that matches `older`, and whether there is one."""
    schedd = _schedd(location)
    try:
        ads = schedd.history(constraint, projection, match=-1, since=classad2.ExprTree(older))
        # Asked second, so that a rotation in between cannot make a short history look whole.
        reaches_back = bool(schedd.history(older, ["ClusterId"], match=1))
    except htcondor2.HTCondorException as error:
        if not re.search(NO_HISTORY, str(error)):
            raise
        return [], False
    return [_evaluated(ad, projection) for ad in ads], reaches_back


def submit(location: Ad, description: str, folder: str) -> int:
    os.chdir(folder)
    result = _schedd(location).submit(htcondor2.Submit(description), spool=True)
    _unspooled.clear()
    _unspooled[result.cluster()] = result
    return int(result.cluster())


def spool(location: Ad, cluster: int) -> None:
    _schedd(location).spool(_unspooled.pop(cluster))


def remove(location: Ad, constraint: str, reason: str) -> int:
    # The bindings drop a reason that is plain text. They pass it on only when it is paired with a code.
    result = _schedd(location).act(htcondor2.JobAction.Remove, constraint, (reason, None))
    if result.get("TotalPermissionDenied") or result.get("TotalError"):
        raise RuntimeError("the schedd did not let us remove the jobs")
    return int(result.get("TotalSuccess", 0))


def restart(location: Ad, constraint: str) -> None:
    result = _schedd(location).act(htcondor2.JobAction.Vacate, constraint)
    if result.get("TotalPermissionDenied") or result.get("TotalError"):
        raise RuntimeError("the schedd did not let us restart the jobs")


def edit(location: Ad, constraint: str, attribute: str, value: str) -> None:
    schedd = _schedd(location)
    try:
        schedd.edit(constraint, attribute, value)
    except htcondor2.HTCondorException:
        # The bindings raise the same error when no job matches and when the schedd refuses.
        if schedd.query(constraint, ["ClusterId"], limit=1):
            raise


def fetch(location: Ad, constraint: str, files: str, folder: str) -> None:
    os.chdir(folder)
    schedd = _schedd(location)
    # Another caller may overwrite TransferOutput between our edit and our retrieve. The retrieve then matches
    # no job, and we try again.
    for _ in range(FETCH_TRIES):
        schedd.edit(constraint, "TransferOutput", files)
        try:
            schedd.retrieve(f"({constraint}) && TransferOutput =?= {files}")
        except htcondor2.HTCondorException as error:
            if "(errno" in str(error) or schedd.query(
                f"({constraint}) && TransferOutput =?= {files}", ["ClusterId"]
            ):
                raise
        if os.listdir():
            return
    raise RuntimeError("other fetches from this DAG kept overwriting its list of files")


def peek(location: Ad, job: str, ending: str, max_bytes: int, timeout_s: float) -> bytes:
    """The bindings cannot ask a starter for a file, so this takes HTCondor's own tool."""
    program = shutil.which("condor_tail", path=htcondor2.param.get("BIN")) or shutil.which("condor_tail")
    if not program:
        raise RuntimeError("this needs HTCondor's condor_tail, which is not installed on this machine")
    cluster = int(job.partition(".")[0])
    ads = query(location, f"ClusterId == {cluster} && JobStatus == 2", ["TransferOutput"])
    files = [
        file for ad in ads for file in re.split(r"[, ]+", str(ad["TransferOutput"])) if file.endswith(ending)
    ]
    if not files:
        raise RuntimeError("the job is no longer running")
    # By its address, since condor_tail would take a schedd's name without an @ for a host's.
    options = ["-name", str(location["MyAddress"]), "-no-stdout", "-maxbytes", str(max_bytes)]
    try:
        done = subprocess.run(
            [program, *options, f"{cluster}.0", files[0]], capture_output=True, timeout=timeout_s
        )
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"its node gave no answer within {timeout_s:.0f} s") from None
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace")[-500:] or "condor_tail failed")
    return done.stdout


def refresh_proxy(location: Ad, cluster: int, proxy: str) -> None:
    _schedd(location).refreshGSIProxy(cluster, 0, proxy, 0)


def with_collector(collector: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return function(htcondor2.Collector(collector), *arguments)


def schedd_ads(collector: Any, projection: list[str]) -> list[Ad]:
    return [_evaluated(ad, projection) for ad in collector.query(htcondor2.AdType.Schedd, "true", projection)]


CALLS: dict[str, Callable[..., Any]] = {
    call.__name__: call
    for call in (
        query,
        history,
        submit,
        spool,
        remove,
        restart,
        edit,
        fetch,
        peek,
        refresh_proxy,
        with_collector,
    )
}


def _call(name: str, arguments: tuple[Any, ...]) -> Any:
    """Repeat a call that fails quickly: a daemon that has restarted rejects our cached security session once.

    A submit is repeated only if it never reached the schedd, and a spool never.
    """
    started = time.monotonic()
    try:
        return CALLS[name](*arguments)
    except htcondor2.HTCondorException as error:
        never_reached_it = "Failed to connect" in str(error)
        repeatable = name != "spool" and (name != "submit" or never_reached_it)
        if not repeatable or time.monotonic() - started > QUICK_S:
            raise
    return CALLS[name](*arguments)


def serve(connection: Connection) -> None:
    connection.send("ready")
    while True:
        name, arguments, deadline_s = connection.recv()
        connection.send("received")
        # The caller kills this process at the deadline. If the caller has died, the alarm ends it instead.
        signal.alarm(math.ceil(deadline_s) + 2)
        try:
            reply = (True, _call(name, arguments))
        except Exception as error:
            reply = (False, " ".join(str(error).split()) or type(error).__name__)
        signal.alarm(0)
        connection.send(reply)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit(0)
