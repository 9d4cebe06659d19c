"""Loads a crabConfig.py, and stands in for the modules of CRAB that it imports.

Arguments: the login, the path of crab_modules.py, and the limits on depth, values and megabytes.
"""

import numbers

MYPY = False
if MYPY:
    from typing import Any, Callable, Sequence

    from plugins.formats.crab.scripts.loading import Problem, answer, load
else:
    from loading import Problem, answer, load

SECTIONS = ("General", "JobType", "Data", "Site", "User", "Debug")
TEXT = (str, type(b"".decode()))
CLIENT_ERRORS = ("ConfigurationException", "ProxyException", "UsernameException", "RESTInterfaceException")


class Section(object):
    def __init__(self, name=None):
        # type: (object) -> None
        pass

    def section_(self, name):
        # type: (str) -> Any
        return vars(self).setdefault(name, Section())

    def listSections_(self):
        # type: () -> list[str]
        return list(vars(self))

    def dictionary_(self):
        # type: () -> dict[str, Any]
        return dict(vars(self))

    def pythonise_(self, prefix="config"):
        # type: (str) -> str
        lines = []
        for name, value in vars(self).items():
            if isinstance(value, Section):
                lines.append("%s.section_(%r)\n%s" % (prefix, name, value.pythonise_(prefix + "." + name)))
            else:
                lines.append("%s.%s = %r\n" % (prefix, name, value))
        return "".join(lines)


class Configuration(Section):
    def __getattr__(self, name):
        # type: (str) -> Any
        """Create a section on first use, so that a file need not declare it with `section_`."""
        if name not in SECTIONS + ("Ads",):
            raise AttributeError(
                "a CRAB configuration has no section %s, only %s" % (name, ", ".join(SECTIONS))
            )
        return self.section_(name)

    def __str__(self):
        # type: () -> str
        """Return the configuration as Python. Users' scripts write this to a file, and submit that."""
        head = "from WMCore.Configuration import Configuration\nconfig = Configuration()\n"
        return head + self.pythonise_()


def unavailable(why):
    # type: (str) -> Callable[..., None]
    def call(*arguments, **options):
        # type: (*object, **object) -> None
        # SystemExit, because users often wrap such calls in `except Exception`.
        raise SystemExit(Problem(why))

    return call


def stand_in(login, installer):
    # type: (str, str) -> None
    def username(*arguments, **options):
        # type: (*object, **object) -> str
        return login

    def nothing(*arguments, **options):
        # type: (*object, **object) -> None
        pass

    classes = {"Configuration": Configuration, "ConfigSection": Section}
    client_error = type("ClientException", (Exception,), {})
    errors = dict((name, type(name, (client_error,), {})) for name in CLIENT_ERRORS)
    utilities = {
        "config": Configuration,
        "ClientException": client_error,
        "getUsername": username,
        "getUsernameFromCRIC": username,
        "getUsernameFromSiteDB": username,
        "setConsoleLogLevel": nothing,
        "getLumiListInValidFiles": unavailable("getLumiListInValidFiles needs CRAB's own client"),
    }
    submits = unavailable("it submits tasks itself, with crabCommand. Give a file that describes one task")
    modules = {
        "WMCore.Configuration": classes,
        "CRABClient.Configuration": classes,
        "CRABClient.UserUtilities": utilities,
        "CRABClient.ClientUtilities": {"LOGLEVEL_MUTE": 60},
        "CRABClient.ClientExceptions": dict(errors, ClientException=client_error),
        "CRABAPI.RawCommand": {"crabCommand": submits},
    }  # type: dict[str, Any]
    shared = {"__name__": "_taskworker_modules"}  # type: dict[str, Any]
    with open(installer) as file:
        exec(compile(file.read(), installer, "exec"), shared)
    shared["install"](modules)


class Budget(object):
    """Limits the size of a configuration, since an expression like range(10**12) could fill the memory."""

    def __init__(self, depth, values, megabytes):
        # type: (int, int, int) -> None
        self.depth, self.values, self.megabytes = depth, values, megabytes
        self.seen = self.characters = 0

    def spend(self, name, value, depth):
        # type: (str, object, int) -> None
        self.seen += 1
        if isinstance(value, (bytes, TEXT[1])):
            self.characters += len(value)
        if depth > self.depth:
            raise Problem("%s is over the limit of %d levels" % (name[:100], self.depth))
        if self.seen > self.values:
            raise Problem("%s takes it over the limit of %d values" % (name[:100], self.values))
        if self.characters > self.megabytes << 20:
            raise Problem("%s takes it over the limit of %d MB" % (name[:100], self.megabytes))


def plain(name, value, budget, depth=0):
    # type: (str, Any, Budget, int) -> Any
    budget.spend(name, value, depth)
    if isinstance(value, Section):
        value = vars(value)
    if isinstance(value, dict):
        for key in value:
            budget.spend(name, key, depth)
        return dict(
            (str(key), plain("%s.%s" % (name, key), item, budget, depth + 1)) for key, item in value.items()
        )
    if isinstance(value, bytes):
        return value.decode("utf-8")
    if isinstance(value, str) and value.encode("utf-8", "ignore").decode("utf-8") != value:
        raise Problem("%s holds bytes that are not UTF-8 text" % name)
    if value is None or isinstance(value, TEXT + (bool,)):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if hasattr(value, "__fspath__"):
        return str(value)
    if hasattr(value, "__iter__"):
        items = [plain(name, item, budget, depth + 1) for item in value]
        return sorted(items, key=str) if isinstance(value, (set, frozenset)) else items
    raise Problem("%s is a %s, and must be text, a number or a list" % (name, type(value).__name__))


def sections(path, arguments):
    # type: (str, Sequence[str]) -> object
    stand_in(arguments[0], arguments[1])
    names = load(path, ())
    found = [
        value for value in [names.get("config")] + list(names.values()) if isinstance(value, Configuration)
    ]
    if not found:
        raise Problem("it makes no CRAB configuration, as `config = CRABClient.UserUtilities.config()` does")
    table = plain("config", found[0], Budget(*map(int, arguments[2:])))
    return dict((name, keys) for name, keys in table.items() if keys != {})


if __name__ == "__main__":
    answer(sections)
