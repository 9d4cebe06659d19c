"""The log of automatic splitting, to which `crab status` links and from which it quotes."""

from collections.abc import Mapping

from worker.api import JobHistory, JobState, Record

SPLITTING_FOLDER = "AutomaticSplitting"
QUOTED_SPLITTING_LOG = f"{SPLITTING_FOLDER}/DagLog0.txt"
LINKED_SPLITTING_LOGS = ("AutomaticSplitting_Log0.txt", SPLITTING_FOLDER, f"{SPLITTING_FOLDER}/")


def probe_log(record: Record, jobs: Mapping[str, JobHistory], name: str) -> bytes | None:
    """Return the log. `crab status` prints lines 2, 5 and 6 of QUOTED_SPLITTING_LOG, from the word PreDAG
    on."""
    probes = [job for job in jobs.values() if job.round.stage == "probe"]
    stages = {round_.plan: round_ for round_ in reversed(record.rounds) if round_.stage != "probe"}
    later = [f"{round_.size} {round_.stage} job(s): {round_.reason}" for round_ in reversed(stages.values())]
    if not probes or (name == QUOTED_SPLITTING_LOG and not (later or record.ended)):
        return None
    finished = [job.last_attempt for job in probes if job.state is JobState.FINISHED and job.last_attempt]
    events, seconds = sum(a.events or 0 for a in finished), sum(a.wall_s or 0 for a in finished)
    head = [
        record.name,
        f"{len(finished)} of {len(probes)} probe job(s) have finished",
        "Their logs are job_out.<id>.<attempt>.txt in the task's folder",
        "",
        f"They processed {events:,} event(s) in {seconds:.0f} s",
        later[0] if later else "No jobs have been sized from them",
    ]
    lines = [f"PreDAG {' '.join(line.split())}" if line else "" for line in head] + later[1:]
    for job in probes:
        failed = job.last_attempt if job.state is JobState.FAILED else None
        why = f" with exit code {failed.exit_code}: {failed.message}" if failed else ""
        lines.append(f"\nJob {job.id}: {job.state}{why} {job.node.note}".rstrip())
    return "\n".join([*lines, ""]).encode(errors="replace")
