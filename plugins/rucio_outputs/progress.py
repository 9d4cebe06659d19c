"""Tells how far a job's transfer has got, from the replicas of that job's files.

The rule's state does not tell: a rule is OK while it is empty, and until Rucio has noticed new files.
"""

from collections.abc import Mapping, Sequence

from plugins.data.web_errors import one_line
from plugins.rucio_outputs.catalogue import RucioFileState, Rule
from worker.api import Lost, OutputFile

RESUBMIT = "Resubmit the job to make its files again."
_THERE = "AVAILABLE"
_MAY_SERVE = (_THERE, "TEMPORARY_UNAVAILABLE")
_STOPPED = ("STUCK", "SUSPENDED")


def has_arrived(files: Sequence[OutputFile], known: Mapping[str, RucioFileState], destination: str) -> bool:
    return all(file.lfn in known and known[file.lfn].states.get(destination) == _THERE for file in files)


def loss(files: Sequence[OutputFile], known: Mapping[str, RucioFileState]) -> Lost | None:
    for file in files:
        if (entry := known.get(file.lfn)) is None:
            continue
        if (entry.bytes, entry.adler32) != (file.size, file.adler32):
            return Lost(f"Rucio already has another file under the name {file.lfn}. {RESUBMIT}")
        if not any(state in _MAY_SERVE for state in entry.states.values()):
            return Lost(f"Rucio has no good copy of {file.lfn} left, at {file.site} or elsewhere. {RESUBMIT}")
    return None


def waiting_note(files: Sequence[OutputFile], known: Mapping[str, RucioFileState], rule: Rule) -> str:
    """Return the note for a waiting job. It names no file, so that `status` can group jobs by their note."""
    destination = rule.rse_expression
    way = f"from {files[0].site} to {destination}"
    states = {known[file.lfn].states.get(destination) if file.lfn in known else None for file in files}
    states.discard(_THERE)
    # If the destination has no replica of a file yet, that file is stuck whenever the rule is.
    if states - {None, "COPYING"} or (None in states and rule.state in _STOPPED):
        why = one_line(rule.error or "Rucio gives no reason")
        remedy = (
            f"Delete rules that you no longer need at {destination}, or ask for more quota."
            if "quota" in why.lower()
            else "If this lasts, show the rule to the sites' admins."
        )
        retry = "Rucio has given up trying." if rule.state == "SUSPENDED" else "Rucio will try again."
        return f"The transfer {way} is stuck (rule {rule.id}): {why}. {retry} {remedy}"
    if None in states:
        return f"Rucio has yet to start the transfer {way} (rule {rule.id})."
    return f"Rucio is copying the files {way} (rule {rule.id})."
