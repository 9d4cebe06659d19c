"""Brings the JSON that earlier releases stored up to the present format.

Formats 1 and 2 kept some facts only as a sentence. Those sentences are recognised here and nowhere else,
so today's messages can be reworded freely.
"""

import re
from typing import Any

Json = dict[str, Any]

_ENDS_WITH_A_RESUBMIT = re.compile(
    "The operator .* killed the task|The task was (killed|stopped)|A new round was not started"
    "|A resubmit request was not carried out|Some jobs ran out of time|Jobs may stay idle"
)


def record_with_codes(record: Json) -> Json:
    if step := record.get("step"):
        note = record.get("note", "")
        if note == "Following the jobs.":
            step["wait_code"] = "jobs"
        elif note.startswith("crabserver's cache "):
            step["wait_code"] = "crabserver_cache"
    if re.match(r"\d+ of \d+ job\(s\) failed", record.get("failure") or ""):
        record["jobs_failed"] = True
    for warning in record.get("warnings", ()):
        if warning.startswith("The proxy of this task could not be renewed"):
            record["proxy_warning"] = warning
        if _ENDS_WITH_A_RESUBMIT.match(warning):
            record.setdefault("until_resubmit", []).append(warning)
    return record


def node_with_codes(node: Json) -> Json:
    if node.get("note") == "A hold of its DAG stopped it.":
        node["stopped_by"] = "hold"
    return node
