"""`taskworker match`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from worker.cli.common import file_argument, json_option, note, print_json, say
from worker.condor.own_pool import find_pool
from worker.settings.loading import load_settings
from worker.sites.reasons import name_jobs, some_of

if TYPE_CHECKING:
    from worker.cli.match_report import JobsMatch, MatchReport

MAX_OUTCOMES = 10


@click.command()
@file_argument
@json_option
def match(file: Path, as_json: bool) -> None:
    """Say where the jobs can run, and why not elsewhere.

    Nothing is submitted. The exit status is 2 if some job fits no site.
    """
    from worker.cli.match_report import report  # `taskworker --help` has no use for HTCondor's bindings

    found = report(file, find_pool(load_settings()))
    if as_json:
        groups = [_as_dict(outcome) for outcome in found.outcomes]
        facts = {name: getattr(found, name) for name in ("fits", "live", "refusal", "warnings")}
        print_json(facts | {"groups": groups})
    else:
        for warning in found.warnings:
            note(f"Warning: {warning}")
        say("\n".join(_lines(found)))
    if not found.fits:
        raise click.exceptions.Exit(2)


def _as_dict(outcome: "JobsMatch") -> dict[str, object]:
    sites = [
        {
            "site": verdict.site,
            "fits": verdict.fits,
            "slots": verdict.slots,
            "queues": verdict.queues,
            "reasons": [{"rule": reason.rule, "text": reason.text} for reason in verdict.reasons],
        }
        for verdict in outcome.verdicts
    ]
    return {"jobs": outcome.job_ids, "fits": outcome.fits, "sites": sites}


def _lines(found: "MatchReport") -> Iterator[str]:
    if not found.live:
        yield "No live slots were seen, so only the queue descriptions were used.\n"
    for outcome in found.outcomes[:MAX_OUTCOMES]:
        fitting = sum(verdict.fits for verdict in outcome.verdicts)
        yield f"{name_jobs(outcome.job_ids).capitalize()}: {fitting} of {len(outcome.verdicts)} sites fit"
        width = max((len(verdict.site) for verdict in outcome.verdicts), default=0)
        for verdict in sorted(outcome.verdicts, key=lambda verdict: not verdict.fits):
            offers = [f"{verdict.slots} live slot{'s' * (verdict.slots > 1)}"] if verdict.slots else []
            offers += [f"queue {some_of(verdict.queues)}"] if verdict.queues else []
            first, *rest = [reason.text for reason in verdict.reasons] or ["; ".join(offers)]
            yield f"  {verdict.site:{width}}  {'yes' if verdict.fits else 'no ':3}  {first}"
            yield from (f"  {'':{width}}       {text}" for text in rest)
    if len(found.outcomes) > MAX_OUTCOMES:
        yield f"And {len(found.outcomes) - MAX_OUTCOMES} more groups of jobs, which --json lists."
    if found.refusal:
        yield f"\nWhatever the sites offer, the task would be refused: {found.refusal}"
