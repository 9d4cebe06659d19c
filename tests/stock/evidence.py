"""What the schedd and the files say of a task. The stories go by these, and not by the task's record."""

import json

from tests.support.waiting import eventually

REMOVED, COMPLETED, HELD = 3, 4, 5
PROMPTLY_S = 60
"""A DAGMan must be back by then. A scheduler job's cool-down would take 300 s."""

SIGN = 'echo "job $1, attempt $CRAB_Retry" >out.txt'


def signing_task(service, script, jobs, **job_type):
    """Each job runs `script`, and then says in its output which attempt it is."""
    return service.task(f"{script}\n{SIGN}", jobs, JobType={"outputFiles": ["out.txt"], **job_type})


def signatures(service, name):
    """Fetch the outputs of a signing task, and return the attempt that wrote each job's."""
    folder = service.folder / "outputs" / name
    service.cli("getoutput", name, "--out", folder, check=None)
    found = {}
    for path in folder.glob("out_*.txt"):
        job_id = path.stem.removeprefix("out_")
        found[job_id] = int(path.read_text().removeprefix(f"job {job_id}, attempt "))
    return found


def ends(pool, name):
    """Return the id, the round and the end of each job that was ever queued: its exit code, or "removed"."""

    def end(ad):
        # A failed job stays in the queue for a while after its end, and a DAGMan that exits removes it.
        if ad["JobStatus"] == COMPLETED or (ad["JobStatus"] == REMOVED and ad.get("CompletionDate")):
            return ad["ExitCode"]
        return "removed" if ad["JobStatus"] == REMOVED else "in the queue"

    ads = sorted(pool.nodes(name), key=lambda ad: (int(ad["CRAB_Id"]), ad["ClusterId"]))
    return [(ad["CRAB_Id"], ad["CRAB_Attempt"], end(ad)) for ad in ads]


def until_ends(pool, name, expected):
    eventually(lambda: ends(pool, name) == expected, lambda: json.dumps(ends(pool, name)))


def started_once(pool, name):
    """Whether no job in the queue or the history was started again in place."""
    return all(ad["NumJobStarts"] <= 1 for ad in pool.nodes(name))


def restart_of(pool, dag, after):
    """Wait until a DAG runs again, and return the seconds that this took by the schedd's clock."""
    this = f"ClusterId == {dag['ClusterId']} && NumJobStarts > {dag['NumJobStarts']}"
    [ad] = eventually(lambda: pool.queue(this, ["JobCurrentStartDate"]), "DAGMan to start again", 400)
    seconds = ad["JobCurrentStartDate"] - int(after)
    print(f"DAGMan was back after {seconds} s.")
    return seconds
