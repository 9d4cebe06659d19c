"""`taskworker web`."""

import asyncio

import click

from worker import logs
from worker.cli.common import note
from worker.contracts.frontend import CRABSERVER
from worker.contracts.registry import FRONTENDS
from worker.services import Services
from worker.settings.loading import load_settings


@click.command()
def web() -> None:
    """Serve the web folders that `crab status` reads."""
    from worker.engine.web import serve  # `taskworker --help` has no use for Tornado

    services = Services(load_settings())
    logs.configure(services.settings.log_level)
    services.redis.ping()
    asyncio.run(serve(services.plugin(FRONTENDS, CRABSERVER), lambda url: note(f"Listening on {url}")))
