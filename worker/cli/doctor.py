"""`taskworker doctor`."""

import sys

import click

from worker import logs
from worker.cli.common import json_option, print_json, say
from worker.contracts.findings import Finding, Verdict
from worker.monitoring.doctor import examine


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check this installation and the services that it names, and say how to fix each problem."""
    logs.configure("error")
    findings = []
    for finding in examine():
        findings.append(finding)
        if not as_json:
            _show(finding)
    failures = sum(finding.verdict is Verdict.FAILED for finding in findings)
    if as_json:
        print_json({"ok": not failures, "checks": findings})
    else:
        say(f"\n{failures} check(s) failed." if failures else "\nNo check failed.")
    sys.exit(bool(failures))


def _show(finding: Finding) -> None:
    verdict = finding.verdict.upper() if finding.remedy else finding.verdict
    say(f"{verdict:<8} {finding.check}: {finding.detail}")
    if finding.remedy:
        say(f"{'':<8} Remedy: {finding.remedy}")
