"""Where a job's transfer stands, by the copies of its own files.

A rule's state is no guide: it is OK while the rule is empty, and until Rucio has noticed new files.
"""

from collections.abc import Mapping, Sequence

from plugins.rucio_outputs.catalogue import Known, Rule
from worker.api import Lost, OutputFile

RESUBMIT = "Resubmit the job to make its files anew."
_THERE = "AVAILABLE"
_MAY_SERVE = (_THERE, "TEMPORARY_UNAVAILABLE")
_STOPPED = ("STUCK", "SUSPENDED")


def has_arrived(files: Sequence[OutputFile], known: Mapping[str, Known], destination: str) -> bool:
    return all(file.lfn in known and known[file.lfn].states.get(destination) == _THERE for file in files)


def loss(files: Sequence[OutputFile], known: Mapping[str, Known]) -> Lost | None:
    for file in files:
        if (entry := known.get(file.lfn)) is None:
            continue
        if (entry.bytes, entry.adler32) != (file.size, file.adler32):
            return Lost(f"Rucio already has another file under the name {file.lfn}. {RESUBMIT}")
        if not any(state in _MAY_SERVE for state in entry.states.values()):
            return Lost(f"Rucio has no good copy of {file.lfn} left, at {file.site} or elsewhere. {RESUBMIT}")
    return None


def waiting_note(files: Sequence[OutputFile], known: Mapping[str, Known], rule: Rule) -> str:
    """Jobs that wait alike get the same words, so that a summary can count them."""
    destination = rule.rse_expression
    way = f"from {files[0].site} to {destination}"
    states = {known[file.lfn].states.get(destination) if file.lfn in known else None for file in files}
    states.discard(_THERE)
    # A file for which the rule has made no copy yet is held up by whatever has stopped the rule.
    if states - {None, "COPYING"} or (None in states and rule.state in _STOPPED):
        why = " ".join((rule.error or "Rucio gives no reason").split())[:300].rstrip(".")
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
