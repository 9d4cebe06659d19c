"""The files in a round's spool folder. The scripts in actions/runtime repeat these names as text."""

from worker.store import bundle

LAYOUT = 3
"""The version of the spool folder's layout that a new round gets. 3 is 2 with packs."""

BOOTSTRAP = "bootstrap.sh"
BUNDLE = bundle.BUNDLE
DESCRIPTION = bundle.DESCRIPTION
WRAPPER = bundle.WRAPPER
TASK = bundle.TASK
SANDBOX = "sandbox.tar.gz"
INPUTS = "inputs"
"""For a chained task: the folder with an archive for each job."""
PROXY = ".crab_proxy"
"""The proxy has this name on the execute node too, where it lies among the user's files."""
DAG = "RunJobs.dag"
KILLED_DAG = "killed.dag"
"""Written anew by the bootstrap script at each start."""
PACKS = "packs.txt"
"""A line for each pack, with the ids of its jobs. A round without packs lacks it."""
NODE_STATE = "node_state"
JOURNAL = "journal.jsonl"
"""The journal of layout 1. Layout 2 has numbered files: see `journal`."""
DAGMAN_LOG = f"{DAG}.dagman.out"
NODES_LOG = f"{DAG}.nodes.log"
DAG_ERRORS = "dag.err"
JOBS = "jobs"
"""The nodes' own folder, so that nothing which a job sends back lands beside a script."""


def journal(number: int) -> str:
    return f"journal.{number}.jsonl"


def inputs(job_id: str) -> str:
    return f"inputs.{job_id}.zip"


def pack(pack_id: str) -> str:
    return f"pack.{pack_id}.json"


def report(job_id: str, retry: int | str) -> str:
    return f"report.{job_id}.{retry}.json"


def result(job_id: str, retry: int | str) -> str:
    return f"result.{job_id}.{retry}.zip"
