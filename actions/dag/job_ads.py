"""The ads that differ from job to job, which monitoring and users' scripts read.

One submit description serves all jobs, so these values contain macros and cannot be escaped. An ad whose text
has special characters is therefore left out.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from actions.front_end import front_end_of
from actions.runtime.job.outputs import numbered
from worker.api import Context, Expr, JobSpec
from worker.condor.writer import describe, literal
from worker.model.ads import SubmitCommands

CRAB_RETRY = "$INT(crab_retry)"

_is_plain = re.compile(r"[\w/#.:@+?=-]*", re.ASCII).fullmatch


def job_ads(context: Context, task: Mapping[str, Any]) -> SubmitCommands:
    """`task` is the content of task.json."""
    outputs = {name: numbered(name, "$(id)") for name in task["outputs"]}
    ads = {"CRAB_Id": "$(id)"}
    if outputs and all(map(_is_plain, outputs)):
        ads["CRAB_localOutputFiles"] = ", ".join(f"{name}={final}" for name, final in outputs.items())
    url = task["stageout"] and task["stageout"]["url"]  # None if the outputs go through Rucio
    if url and all(map(_is_plain, (url, *outputs))):
        folder = f"{task['stageout']['url']}/$(thousand:0000)"
        stored = ("log/cmsRun_$(id).log.tar.gz", *outputs.values())
        ads["CRAB_Destination"] = ", ".join(f"{folder}/{name}" for name in stored)
    front_end = front_end_of(context)
    web_folder = front_end and front_end.web_folder(context.record)
    if web_folder and _is_plain(web_folder):
        ads["CRAB_JobLogURL"] = f"{web_folder}/job_out.$(id).{CRAB_RETRY}.txt"
    return {
        "crab_retry": Expr("$(retry) + $(earlier:0)"),
        "MY.CRAB_Retry": Expr(CRAB_RETRY),
        **{f"MY.{name}": Expr(f'"{text}"') for name, text in ads.items()},
    }


def block_numbers(jobs: Sequence[JobSpec]) -> dict[str, int]:
    """Give a number to each block that is the first block of a job."""
    blocks = dict.fromkeys(job.blocks[0] for job in jobs if job.blocks)
    return {block: number for number, block in enumerate(filter(_is_plain, blocks))}


def block_file(jobs: Sequence[JobSpec], numbers: Mapping[str, int]) -> str:
    """Return the part of the submit description that gives these jobs their CRAB_DataBlock."""
    return describe(dict(_block_commands(jobs, numbers)))


def _block_commands(jobs: Sequence[JobSpec], numbers: Mapping[str, int]) -> Iterator[tuple[str, Expr]]:
    for block in block_numbers(jobs):
        yield f"block_{numbers[block]}", Expr(literal(block))
    yield "block_none", Expr("undefined")
    yield "MY.CRAB_DataBlock", Expr("$(block_$(block:none))")
