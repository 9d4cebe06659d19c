"""Loads the classes that installed packages name in their entry points."""

import difflib
import inspect
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Generic, TypeVar

from worker.errors import SettingsError

Loaded = TypeVar("Loaded", covariant=True)


@cache
def installed_entry_points() -> dict[str, list[EntryPoint]]:
    points = entry_points()
    return {group: list(points.select(group=group)) for group in points.groups}


@dataclass(frozen=True)
class Kind(Generic[Loaded]):
    """An entry-point group, and the class that its members derive from."""

    group: str
    base: type
    needs_override: bool = False
    """Whether a member must override at least one method of `base`, although none is abstract."""

    def entries(self) -> dict[str, EntryPoint]:
        found: dict[str, EntryPoint] = {}
        for point in installed_entry_points().get(self.group, ()):
            first = found.setdefault(point.name, point)
            if first.value != point.value:
                raise SettingsError(
                    f"Two packages provide {point.name!r} in {self.group}: {first.value} and {point.value}."
                )
        return found

    def load(self, name: str) -> type[Loaded]:
        entries = self.entries()
        if name not in entries:
            close = difflib.get_close_matches(name, entries, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Installed: {', '.join(sorted(entries))}."
            raise SettingsError(f"There is no {name!r} in {self.group}. {hint}")
        try:
            loaded: type[Loaded] = entries[name].load()
        except Exception as error:
            raise SettingsError(f"{name!r} in {self.group} cannot be imported: {error}") from error
        if flaw := _flaw(loaded, self.base, self.needs_override):
            raise SettingsError(f"{name!r} in {self.group} is not a complete {self.base.__name__}: {flaw}.")
        return loaded


def _flaw(loaded: object, base: type, needs_override: bool) -> str | None:
    if not inspect.isclass(loaded) or not issubclass(loaded, base):
        return "it does not derive from that class"
    if inspect.isabstract(loaded):
        return f"it lacks {', '.join(sorted(vars(loaded)['__abstractmethods__']))}"
    methods = [name for name, value in vars(base).items() if inspect.isfunction(value)]
    if awaited := [name for name in methods if inspect.iscoroutinefunction(getattr(loaded, name))]:
        return f"{awaited[0]} is async, and would never run"
    if needs_override and all(getattr(loaded, name) is getattr(base, name) for name in methods):
        return f"it has none of {', '.join(methods)}"
    return None
