"""`taskworker web`."""

import asyncio

import click

from worker import logs
from worker.cli.common import note
from worker.contracts.registry import FRONTENDS
from worker.services import Services
from worker.settings.loading import load_settings


@click.command()
@click.argument("front_end", required=False)
def web(front_end: str | None) -> None:
    """Serve a front end's web files, such as the folders that `crab status` reads."""
    from worker.cli.web_server import serve  # `taskworker --help` has no use for Tornado

    services = Services(load_settings())
    logs.configure(services.settings.log_level)
    services.redis.ping()
    chosen = services.plugin(FRONTENDS, front_end or services.settings.front_end)
    asyncio.run(serve(chosen, lambda url: note(f"Listening on {url}")))
