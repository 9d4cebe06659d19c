"""A campaign as `status` prints it: one table, and the commands to type next."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from worker.cli.common import clock, table
from worker.cli.task_text import AdviceContext, duration
from worker.client.campaign import by_message
from worker.engine.campaign_view import CampaignView, SampleView
from worker.model.states import Status
from worker.store.campaigns import UNSUBMITTED

CAUSE_WIDTH = 100
MAX_WARNINGS = 10


def campaign_exit_status(view: CampaignView) -> int:
    """The worst of its samples'."""
    if any(sample.status == Status.SUBMITREFUSED for sample in view.samples.values()):
        return 2
    return int(view.status is not Status.COMPLETED)


def campaign_lines(view: CampaignView, situation: AdviceContext) -> Iterator[str]:
    samples = view.samples
    statuses = Counter(sample.status for sample in samples.values())
    yield f"Campaign: {view.name}"
    yield f"Status:   {view.status}"
    yield f"Samples:  {', '.join(f'{count} {status}' for status, count in statuses.most_common())}"
    if view.outputs_expire:
        yield f"Expires:  {clock(view.outputs_expire)}. Then the first of its tasks is deleted."
    warnings = by_message((name, text) for name, sample in samples.items() for text in sample.warnings)
    yield from (f"Warning:  {line}" for line in warnings[:MAX_WARNINGS])
    if warnings[MAX_WARNINGS:]:
        yield f"Warning:  ... and {len(warnings) - MAX_WARNINGS} more; --json shows all."
    head = ["Sample", "Status", "Jobs", "Finished", "Running", "Failed", "Done", "Left", "Merge", "Cause"]
    rows = [head, *([name, *_cells(sample)] for name, sample in samples.items())]
    if not any(sample.merge_status for sample in samples.values()):
        rows = [[*row[:-2], row[-1]] for row in rows]
    yield f"\n{table(rows)}"
    outdated = ",".join(name for name, sample in samples.items() if sample.is_outdated)
    if outdated or UNSUBMITTED in statuses:
        again = f", with --again {outdated}" * bool(outdated)
        yield f"\nSubmit the file of {view.name} again{again}."
        yield "If it reads another campaign, mend that one first."
    if advice := list(_next_commands(view, situation)):
        yield "\nNext:"
        yield from (f"  taskworker {command}" for command in advice)


def _cells(sample: SampleView) -> list[str]:
    counts = Counter(sample.counts)
    return [
        sample.status,
        *map(
            str, (counts.total(), counts["finished"], counts["running"], counts["failed"] + counts["killed"])
        ),
        sample.done_in_words,
        "" if sample.left_s is None else f"~{duration(sample.left_s)}",
        sample.merge_status or "",
        textwrap.shorten(sample.cause[: 2 * CAUSE_WIDTH], CAUSE_WIDTH, placeholder=" ..."),
    ]


def _next_commands(view: CampaignView, situation: AdviceContext) -> Iterator[str]:
    name, samples = shlex.quote(view.name), view.samples.values()
    show = "".join(f" --show {shlex.quote(str(path))}" for path in situation.shown)
    if troubled := [s.current_task for s in samples if s.cause and s.current_task]:
        yield f"status {troubled[0]}"
    failed = (Status.FAILED, Status.KILLED, Status.SUBMITFAILED)
    if any(s.status in failed and not s.is_outdated for s in samples):
        yield f"resubmit {name}{show}"
    if not view.ended:
        yield f"up{show}" if situation.stack_is_stopped else f"status {name} --wait"
    elif any(sample.done for sample in samples):
        out = situation.out or Path("results", view.name.rpartition("/")[2])
        yield f"getoutput {name} --out {shlex.quote(str(out))}"
