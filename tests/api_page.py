"""Describes the names of a module in Markdown. One that is not documented is an error."""

import ast
import inspect
import re
from enum import Enum
from importlib import import_module

from worker.cli.reference import field_strings, strings_in

BORROWED = {"replace": "`replace(record, **fields)` returns a changed copy of a frozen record."}


def entries(module):
    homes = {
        alias.name: node.module
        for node in ast.parse(inspect.getsource(module)).body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    for name in sorted(module.__all__, key=str.lower):
        thing = getattr(module, name)
        text = BORROWED.get(name) or _about(name, thing, homes.get(name, module.__name__))
        if not text:
            raise ValueError(f"{module.__name__}.{name} is not documented")
        head = _signature(name, thing) if inspect.isfunction(thing) else name
        yield f"### `{head}`\n\n{text}\n"
        if members := list(_members(thing)):
            yield "".join(f"- {line}\n" for line in members)


def _about(name, thing, home):
    if inspect.ismodule(thing) or (getattr(thing, "__name__", None) == name and callable(thing)):
        own = vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__
        return own and not own.startswith(f"{name}(") and _line(own)
    return strings_in(inspect.getsource(import_module(home))).get(name)


def _members(thing):
    if inspect.ismodule(thing):
        members = {n: v for n, v in vars(thing).items() if getattr(v, "__module__", "") == thing.__name__}
    elif not (inspect.isclass(thing) and thing.__module__.startswith("worker")):
        return
    elif issubclass(thing, Enum):
        yield ", ".join(f"`{member.name}`" for member in thing)
        return
    else:
        if thing.__name__ == "Settings":  # its fields have a page of their own
            members = vars(thing.__base__)
        else:
            members, strings = vars(thing), field_strings(thing)
            fields = [name for name in inspect.get_annotations(thing) if name[0] != "_"]
            if plain := [f"`{name}`" for name in fields if name not in strings]:
                yield ", ".join(plain)
            yield from (f"`{name}`: {strings[name]}" for name in fields if name in strings)
    is_protocol = getattr(thing, "_is_protocol", False)
    for name, member in members.items():
        if name[0] == "_" or not (inspect.isfunction(member) or isinstance(member, property)):
            continue
        # The rest of a protocol serves our own actions.
        if member.__doc__ or not is_protocol:
            head = name if isinstance(member, property) else _signature(name, member)
            yield f"`{head}`" + (f": {_line(member.__doc__)}" if member.__doc__ else "")


def _signature(name, function):
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return name + re.sub(r"=(Ellipsis|<function .*?>)", "=...", str(inspect.Signature(bare)))


def _line(text):
    return " ".join(text.split())
