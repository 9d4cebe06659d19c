"""`taskworker schedds`."""

import getpass
import os
import socket
from typing import Any

import click
import msgspec

from worker.cli.common import clock, json_option, note, print_json, say, table
from worker.client.client import Client
from worker.errors import Refuse, quoted
from worker.schedds.availability import ScheddStatus, schedd_statuses
from worker.settings.published import is_undecided


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def schedds(context: click.Context, as_json: bool) -> None:
    """Show our statistics and the collector's job counts for each schedd, or drain one."""
    if context.invoked_subcommand:
        return
    client = _client()
    client.has_workers()
    services = client.services.as_the_workers()  # this refreshes the list of schedds that they read
    if is_undecided(services.settings):
        note("Warning: no worker has published its limits yet. These weights and limits are this machine's.")
    found = []
    for collector in (None, *services.settings.schedds.other_collectors):
        listing = services.directory.refresh(collector)
        if listing.asked - listing.answered > 1:
            note(f"Warning: the collector does not answer. Its view is from {clock(listing.answered)}.")
        found += schedd_statuses(services, collector)
    unlisted = sorted(set(services.store.watched_schedds()) - {schedd.offer.name for schedd in found})
    for name in unlisted:
        note(f"Warning: {name} has our tasks, but the collector does not list it.")
    if as_json:
        print_json([_as_json(schedd) for schedd in found])
        return
    head = ["Schedd", "State", "Weight", "Our DAGs", "Waiting", "Running", "Idle", "Held", "Submissions"]
    say(table([head, *map(_row, found)]))
    say("Running, Idle and Held count DAGs too. A DAG that has ended with failures stays held.")
    for schedd in found:
        stats, name = schedd.stats, schedd.offer.name
        if stats.last_success:
            say(f"{name}: last success {clock(stats.last_success)}, in {stats.last_s * 1000:.0f} ms")
        if stats.last_failure:
            say(f"{name}: last error {clock(stats.last_failure)}: {stats.last_error}")
        if stats.unreachable:
            say(f"{name}: {stats.unreachable}")


def _client() -> Client:
    client = click.get_current_context().with_resource(Client())
    if not client.services.settings.collector:
        client.settings_for_jobs()  # which finds an existing pool
    return client


def _as_json(schedd: ScheddStatus) -> dict[str, Any]:
    offer = schedd.offer
    head = {"name": offer.name, "state": schedd.why, "weight": offer.weight, "waiting": schedd.queueing}
    stats = msgspec.structs.asdict(schedd.stats)
    return head | {"dags": offer.dags, "max_dags": offer.max_dags, **stats, "collector": dict(offer.ad)}


def _row(schedd: ScheddStatus) -> list[str]:
    offer = schedd.offer
    jobs = [str(offer.ad.get(f"Total{state}Jobs", "?")) for state in ("Running", "Idle", "Held")]
    ours = [f"{offer.weight:g}", f"{offer.dags}/{offer.max_dags}", str(schedd.queueing)]
    return [offer.name, schedd.why, *ours, *jobs, schedd.stats.summary]


def _set_drained(name: str, drained: bool) -> None:
    client = _client()
    services = client.services.as_the_workers()
    if services.directory.location(name) is None and name not in services.directory.schedds():
        raise Refuse(
            f"There is no schedd named {quoted(name)}. Known: {', '.join(services.directory.listed())}."
        )
    user = os.environ.get("SUDO_USER") or getpass.getuser()
    services.stats.set_drained(name, drained, f"The operator {user}, in a shell on {socket.gethostname()},")
    client.has_workers()  # warns if that was the last one


@schedds.command()
@click.argument("name")
def drain(name: str) -> None:
    """Send no new DAGs to a schedd. The DAGs that it has keep running."""
    _set_drained(name, True)
    say(f"{name} is drained: it gets no new DAGs.")


@schedds.command()
@click.argument("name")
def resume(name: str) -> None:
    """Use a drained or resting schedd again."""
    _set_drained(name, False)
    say(f"{name} is in use again.")
