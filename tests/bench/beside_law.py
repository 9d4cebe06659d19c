"""The same short jobs with law and with `taskworker run`, as one ordinary user of a stock pool."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.bench.table import at_most, row
from tests.stock.pool import StockPool
from tests.stock.user import User
from tests.support.service import write_task
from tests.support.waiting import eventually
from worker.settings.existing_pool import DEFAULTS

LAW = Path(__file__).with_name("law")
ENTER_LAW = ". law/venv/bin/activate && export PYTHONPATH=~/law LAW_CONFIG_FILE=~/law/law.cfg"
TIMEOUT_S = 4 * 3600


def install_law(user):
    """The pool's machine reaches no package index, so it is handed the files."""
    folder = shutil.copytree(LAW, user.home / "law")
    wheels = [
        "wheel",
        "--quiet",
        "--requirement",
        folder / "requirements.txt",
        "--wheel-dir",
        folder / "wheels",
    ]
    subprocess.run([sys.executable, "-m", "pip", "--disable-pip-version-check", *wheels], check=True)
    user.own("law")
    user.sh("python3 -m venv law/venv")
    user.sh(f"{ENTER_LAW} && pip install --quiet --no-index --find-links law/wheels -r law/requirements.txt")


def law_command(user, folder, jobs, per_slot, poll_s):
    options = f"--jobs {jobs} --folder ~/{folder} --tasks-per-job {per_slot} --poll-interval {poll_s}s"
    return f"{ENTER_LAW} && law run numbers_workflow.Numbers --workflow htcondor {options}"


def our_command(user, folder, jobs, per_slot, poll_s):
    job_type = {"outputFiles": ["out.txt"]} | ({"jobsPerSlot": per_slot} if per_slot > 1 else {})
    write_task(user.home / f"{folder}-task", 'echo "$1" >out.txt', jobs, JobType=job_type)
    user.own(f"{folder}-task")
    run = f"taskworker run --pool existing {folder}-task/task.json --out {folder}"
    return f"TASKWORKER_SCHEDDS__LOOK_INTERVAL_S={poll_s} {run}"


def seconds_to_last_output(pool, user, side, jobs, per_slot, poll_s):
    """Each run finds no slot claimed, and none of our processes started."""
    eventually(lambda: "Claimed" not in pool.run("root", "condor_status", "-af", "State").stdout, timeout=600)
    folder = f"{side.__name__.removesuffix('_command')}-{per_slot}"
    command, started = side(user, folder, jobs, per_slot, poll_s), time.time()
    user.sh(command, timeout=TIMEOUT_S)
    command_s = time.time() - started
    user.sh("taskworker down --pool existing", check=None)

    outputs = {path.name: path for path in (user.home / folder).glob("out_*")}
    expected = {f"out_{number}.txt": f"{number}\n" for number in range(1, jobs + 1)}
    assert {name: path.read_text() for name, path in outputs.items()} == expected
    seconds = max(path.stat().st_ctime for path in outputs.values()) - started
    print(
        f"    {folder}: {jobs} outputs after {seconds:.1f} s; the command ended after {command_s:.1f}",
        flush=True,
    )
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=int, nargs="?", default=1000)
    parser.add_argument("--per-slot", type=int, nargs="+", default=[1, 25], help="jobs in one HTCondor job")
    parser.add_argument("--poll-s", type=int, default=DEFAULTS["schedds"]["look_interval_s"], help="for both")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        pool = StockPool(Path(folder))
        try:
            user = User(pool, "alice")
            install_law(user)
            for per_slot in arguments.per_slot:
                case = (arguments.jobs, per_slot, arguments.poll_s)
                ours, laws = (
                    seconds_to_last_output(pool, user, s, *case) for s in (our_command, law_command)
                )
                row(f"{arguments.jobs} jobs, {per_slot} to a slot / law", ours, laws, "s", at_most(1))
        finally:
            pool.stop()


if __name__ == "__main__":
    main()
