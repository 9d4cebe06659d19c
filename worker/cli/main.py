"""The `taskworker` command. A subcommand's module is imported only when it is used."""

import atexit
import gc
import signal
import sys
from importlib import import_module

import click
from redis import RedisError

from worker.errors import Refuse, SettingsError, TaskWorkerError, printable

_COMMANDS = {
    "run": "run:run",
    "up": "up:up",
    "submit": "submit:submit",
    "status": "status:status",
    "list": "status:list_tasks",
    "resubmit": "control:resubmit",
    "recover": "control:recover",
    "kill": "control:kill",
    "outputs": "outputs:outputs",
    "getoutput": "results:getoutput",
    "getlog": "results:getlog",
    "report": "report:report",
    "multicrab": "multicrab:multicrab",
    "plan": "submit:plan",
    "match": "match:match",
    "schedds": "schedds:schedds",
    "abandon": "control:abandon",
    "repair": "repair:repair",
    "purge": "purge:purge",
    "plugins": "plugins:plugins",
    "settings": "settings:settings",
    "doctor": "doctor:doctor",
    "metrics": "metrics:metrics",
    "web": "web:web",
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


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        cmd_name = _AS_IN_CRAB.get(cmd_name, cmd_name)
        if cmd_name not in _COMMANDS:
            return None
        module, _, function = _COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(import_module(f"worker.cli.{module}"), function)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="crab-taskworker")
@click.option("--quiet", "--debug", is_flag=True, hidden=True, expose_value=False)
def taskworker() -> None:
    """Run CRAB tasks as HTCondor DAGs.

    Exit status: 0 done, 1 the task or the service failed, 2 the request was refused.
    """


def main() -> None:
    atexit.register(gc.freeze)  # or Python would search all that was imported for cycles, only to exit
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # mind nohup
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
