"""`taskworker metrics` and `taskworker web`, the two HTTP servers."""

import asyncio
from contextlib import suppress

import click
from prometheus_client import CollectorRegistry, generate_latest, start_http_server

from worker import logs
from worker.cli.common import note, say
from worker.contracts.registry import FRONTENDS
from worker.errors import Fail
from worker.monitoring.metrics import ServiceMetrics
from worker.services import Services
from worker.settings.loading import load_settings
from worker.store.connection import connect


@click.command()
@click.option("--address", help="Where to listen.  [default: monitoring.metrics_address]")
@click.option(
    "--port", type=click.IntRange(0, 65535), help="0 takes a free one.  [default: monitoring.metrics_port]"
)
@click.option("--once", is_flag=True, help="Print the metrics and exit.")
def metrics(address: str | None, port: int | None, once: bool) -> None:
    """Serve Prometheus metrics for the whole service."""
    settings = load_settings()
    logs.configure(settings.log_level)
    redis = connect(settings)  # a missing or malformed URL is reported now, not at the first scrape
    registry = CollectorRegistry()
    registry.register(ServiceMetrics(Services(settings)))
    if once:
        redis.ping()
        click.echo(generate_latest(registry), nl=False)
        return
    address = address or settings.monitoring.metrics_address
    port = settings.monitoring.metrics_port if port is None else port
    try:
        server, thread = start_http_server(port, address, registry)
    except OSError as error:
        raise Fail(f"The metrics cannot be served on {address}, port {port}: {error.strerror}.") from None
    with suppress(KeyboardInterrupt):
        say(f"Metrics: http://{f'[{address}]' if ':' in address else address}:{server.server_port}/metrics")
        thread.join()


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
