"""Everything that the release dd6e964 offered is still there, and can be called as before."""

import inspect
import json
import subprocess
import sys
from functools import reduce
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path
from pkgutil import resolve_name

import click

from tests.support.service import ROOT, clean_environment
from worker.cli.main import taskworker
from worker.moved import MOVED
from worker.settings import Settings

RELEASED = json.loads(Path(__file__).with_name("names.json").read_text())
MODULES = Path(__file__).with_name("modules.txt").read_text().split()


def find(path):
    module, _, name = path.partition(":")
    exec(f"from {module} import {name.partition('.')[0]}", {})  # as a plugin does; it may be a module
    return resolve_name(path)


def test_functions_and_classes_take_the_same_arguments():
    for path, before in RELEASED["python"].items():
        thing = find(path)
        if not before:
            continue
        now = inspect.signature(thing).parameters
        was_needed = {name for name, needed in before if needed}
        assert {name for name, _ in before} <= now.keys(), path
        for name, parameter in now.items():
            is_optional = parameter.default is not parameter.empty or "VAR" in parameter.kind.name
            assert is_optional or name in was_needed, f"{path} needs {name}"
        if inspect.isfunction(thing):
            assert list(now)[: len(before)] == [name for name, _ in before], path


def spellings(command, words):
    yield words
    yield from (f"{words} {flag}" for option in command.params for flag in option.opts)
    context = click.Context(command)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from spellings(command.get_command(context, name), f"{words} {name}")


def test_commands_flags_entry_points_and_settings():
    points = (f"{point.group}:{point.name}" for point in distribution("crab-taskworker").entry_points)
    assert set(RELEASED["named"]) - {*spellings(taskworker, "taskworker"), *points} == set()
    for key in RELEASED["settings"]:
        *tables, last = key.split(".")[1:]
        assert hasattr(reduce(getattr, tables, Settings()), last), key


def test_every_module_is_importable_under_its_old_name(tmp_path):
    code = f"import importlib; [importlib.import_module(name) for name in {MODULES[::-1]}]"
    env = clean_environment(TASKWORKER_HOME=tmp_path, TASKWORKER_REDIS_URL=f"unix://{tmp_path}/none")
    subprocess.run([sys.executable, "-c", code], env=env, check=True)
    for old, new in MOVED.items():
        assert import_module(old) is import_module(new)
        assert import_module(new).__name__ == new
        assert not (ROOT / old.replace(".", "/")).with_suffix(".py").exists()
