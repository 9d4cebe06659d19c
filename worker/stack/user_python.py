"""The user's Python environment: where its files are, and how a job enters it."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from worker.errors import Refuse
from worker.stack.paths import is_within

PROBE_DEADLINE_S = 120

# Runs in the user's Python, which may be old. The finders are setuptools' editable installs.
_PROBE = """
import json, os, site, sys
finders = [module for name, module in sys.modules.items() if name.startswith("__editable__")]
mapped = [path for finder in finders for path in getattr(finder, "MAPPING", {}).values()]
for finder in finders:
    mapped += sum(getattr(finder, "NAMESPACES", {}).values(), [])
print("\\n" + json.dumps({
    "version": "%d.%d" % sys.version_info[:2],
    "prefix": sys.prefix,
    "base": getattr(sys, "base_prefix", sys.prefix),
    "home": getattr(sys, "_home", None) or os.path.dirname(sys.executable),
    "user_base": site.USER_BASE if site.USER_SITE in sys.path else None,
    "path": sys.path,
    "mapped": mapped,
}))
"""


@dataclass(frozen=True)
class UserPython:
    program: Path
    version: str
    imports: list[Path]
    """Where it finds its packages. Some of these may not exist."""
    paths: list[Path]
    """The files and folders that it needs, besides the system's programs."""
    variables: dict[str, str]
    is_environment: bool
    """Whether `python` and `python3` in the program's folder are this Python."""


def active_program() -> Path:
    """A virtual environment comes first, since it is often entered from conda's base."""
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        prefix = os.environ.get(variable)
        if prefix and os.path.exists(program := Path(prefix, "bin/python").absolute()):
            return program
    return Path(sys.executable)


def user_python() -> UserPython:
    program = active_program()
    facts = _ask(program)
    prefix, base = Path(facts["prefix"]), Path(facts["base"])
    variables = {"PYTHONUSERBASE": facts["user_base"]} if facts["user_base"] else {}
    if (prefix / "pyvenv.cfg").exists():
        variables["VIRTUAL_ENV"] = str(prefix)
    elif (prefix / "conda-meta").exists():
        variables["CONDA_PREFIX"] = str(prefix)
    searched = [Path(name) for name in facts["path"] if os.path.isabs(name)]
    own = {*_parts(prefix), *_parts(base)}
    sources = [path for path in searched if not is_within(path, own)]
    sources += [path for name in facts["mapped"] for path in (Path(name), Path(f"{name}.py"))]
    sources += [path for folder in searched for path in folder.glob("*") if path.is_symlink()]
    # Where an import hook does not say which parts of a project it needs, it gets them all.
    projects = [project for folder in searched for project in _editable_projects(folder)]
    sources += [top for top in projects if not any(path.is_relative_to(top) for path in sources)]
    paths = [program, Path(facts["home"]), *own, *searched, *sources]
    is_environment = bool(variables.keys() - {"PYTHONUSERBASE"})
    return UserPython(program, facts["version"], [*searched, *sources], paths, variables, is_environment)


def _ask(program: Path) -> Any:
    try:
        answer = subprocess.run(
            [program, "-E", "-c", _PROBE], cwd="/", capture_output=True, timeout=PROBE_DEADLINE_S, check=True
        )
        return json.loads(answer.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        raise Refuse(
            f"Jobs are to use {program}, but it does not run. Repair that environment, or deactivate it."
        ) from None


def _parts(prefix: Path) -> list[Path]:
    """Return only Python's part of a prefix, which can be a project's folder, ~/.local or conda's base."""
    if (prefix / "conda-meta").exists():
        return [path for path in prefix.glob("[!.]*") if path.name not in ("envs", "pkgs")]
    in_venv = ("pyvenv.cfg", "share", "etc") if (prefix / "pyvenv.cfg").exists() else ()
    return [prefix / name for name in ("bin", "lib", "lib64", "include", *in_venv)]


def _editable_projects(site_packages: Path) -> Iterator[Path]:
    for record in site_packages.glob("*.dist-info/direct_url.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            origin = json.loads(record.read_bytes())
            if origin["dir_info"]["editable"]:
                yield Path(unquote(urlsplit(origin["url"]).path))
