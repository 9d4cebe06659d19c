"""The `taskworker` command. A subcommand's module is imported only when it is used."""

import atexit
import gc
import os
import signal
import sys
from pkgutil import resolve_name

import click
from redis import RedisError

from worker.errors import Refuse, SettingsError, TaskWorkerError, printable

_COMMANDS = {
    "run": "worker.cli.run:run",
    "up": "worker.cli.up:up",
    "down": "worker.cli.down:down",
    "submit": "worker.cli.submit:submit",
    "status": "worker.cli.status:status",
    "list": "worker.cli.status:list_tasks",
    "resubmit": "worker.cli.control:resubmit",
    "recover": "worker.cli.control:recover",
    "kill": "worker.cli.control:kill",
    "outputs": "worker.cli.results:outputs",
    "getoutput": "worker.cli.results:getoutput",
    "getlog": "worker.cli.results:getlog",
    "report": "worker.cli.report:report",
    "multicrab": "worker.cli.multicrab:multicrab",
    "plan": "worker.cli.submit:plan",
    "match": "worker.cli.match:match",
    "schedds": "worker.cli.schedds:schedds",
    "abandon": "worker.cli.control:abandon",
    "repair": "worker.cli.repair:repair",
    "purge": "worker.cli.purge:purge",
    "plugins": "worker.cli.installation:plugins",
    "settings": "worker.cli.installation:settings",
    "doctor": "worker.cli.installation:doctor",
    "metrics": "worker.cli.serve:metrics",
    "web": "worker.cli.serve:web",
}
_AS_IN_CRAB = {
    "sub": "submit",
    "st": "status",
    "tasks": "list",
    "rec": "recover",
    "out": "getoutput",
    "output": "getoutput",
    "log": "getlog",
    "rep": "report",
}


def use_pool(context: click.Context, pool: str | None) -> None:
    """Set the variable until the command ends, so that the processes that it starts get it too."""
    if pool:
        before = os.environ.get("TASKWORKER_POOL", "")
        os.environ["TASKWORKER_POOL"] = pool
        context.call_on_close(lambda: os.environ.update(TASKWORKER_POOL=before))


_POOL_OPTION = click.Option(
    ["--pool"],
    type=click.Choice(["private", "existing"], case_sensitive=False),
    is_eager=True,
    expose_value=False,
    callback=lambda context, _option, pool: use_pool(context, pool),
    help="existing: the pool that condor_submit uses here.  [default: that of your latest task]",
)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        cmd_name = _AS_IN_CRAB.get(cmd_name, cmd_name)
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = resolve_name(_COMMANDS[cmd_name])
        if _POOL_OPTION not in command.params:
            command.params.append(_POOL_OPTION)
        return command


@click.group(cls=_LazyGroup, params=[_POOL_OPTION], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="crab-taskworker")
@click.option("--quiet", "--debug", is_flag=True, hidden=True, expose_value=False)
def taskworker() -> None:
    """Run CRAB tasks as HTCondor DAGs.

    Exit status: 0 done, 1 the task or the service failed, 2 the request was refused.
    """


def main() -> None:
    atexit.register(gc.freeze)  # skips the last garbage collection, which only slows the exit
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores it
            signal.signal(number, signal.default_int_handler)
    try:
        taskworker()
    except (Refuse, SettingsError) as error:
        _leave(str(error), 2)
    except TaskWorkerError as error:
        _leave(str(error), 1)
    except RedisError as error:
        from worker.store.connection import trouble

        _leave(trouble(error), 1)
    except OSError as error:
        _leave(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)


def _leave(message: str, status: int) -> None:
    click.echo(f"taskworker: {printable(message)}", err=True)
    sys.exit(status)
