"""Stand-ins for the parts of CRAB's client that scripts import."""

import getpass
import logging
import runpy
from importlib import import_module
from typing import Any

from worker.model import crab_modules

LOGGER, MUTE = "CRAB3", 60
EXCEPTIONS = "CRABClient.ClientExceptions"
SECTIONS = ("General", "JobType", "Data", "Site", "User", "Debug")
_EXCEPTION_NAMES = """TaskNotFound CachefileNotFound Config InputFileNotFound Configuration RESTCommunication
    ProxyCreation Environment Username Proxy UnknownOption SandboxTooBig CommandFailed RESTInterface
    RucioClient"""


class ConfigSection:
    def __init__(self, name: str | None = None) -> None:
        pass

    def section_(self, name: str) -> Any:
        return vars(self).setdefault(name, ConfigSection())

    def listSections_(self) -> list[str]:
        return list(vars(self))

    def dictionary_(self) -> dict[str, Any]:
        return dict(vars(self))

    def pythonise_(self, prefix: str = "config") -> str:
        return "".join(
            f"{prefix}.section_({name!r})\n{value.pythonise_(f'{prefix}.{name}')}"
            if isinstance(value, ConfigSection)
            else f"{prefix}.{name} = {value!r}\n"
            for name, value in vars(self).items()
        )


class Configuration(ConfigSection):
    def __str__(self) -> str:
        return (
            f"from WMCore.Configuration import Configuration\nconfig = Configuration()\n{self.pythonise_()}"
        )


def config() -> Configuration:
    made = Configuration()
    for name in SECTIONS:
        made.section_(name)
    return made


def crab_error(kind: str, message: object) -> Exception:
    """Return an exception of the class that the script has imported: CRAB's own, or our stand-in."""
    module = import_module("CRABAPI" if kind == "BadArgument" else EXCEPTIONS)
    error: Exception = getattr(module, f"{kind}Exception")(str(message))
    return error


def load_configuration(path: str) -> Any:
    names = runpy.run_path(str(path))
    for value in (names.get("config"), *names.values()):
        if type(value).__name__ == "Configuration":
            return value
    raise crab_error("Configuration", f"{path} makes no CRAB configuration.")


def _username(*_: object, **__: object) -> str:
    return getpass.getuser()


def _set_level(level: int) -> None:
    logging.getLogger(LOGGER).setLevel(level)


def _exceptions(module: str, base: str, names: list[str]) -> dict[str, Any]:
    root = type(base, (Exception,), {"__module__": module})
    return {base: root, **{name: type(name, (root,), {"__module__": module}) for name in names}}


def _members(raw_command: dict[str, Any]) -> dict[str, dict[str, Any]]:
    module = EXCEPTIONS
    errors = _exceptions(module, "ClientException", [f"{name}Exception" for name in _EXCEPTION_NAMES.split()])
    missing = "MissingOptionException"
    errors[missing] = type(missing, (errors["ConfigurationException"],), {"__module__": module})
    classes = {
        "Configuration": Configuration,
        "ConfigSection": ConfigSection,
        "loadConfigurationFile": load_configuration,
    }
    colors = dict.fromkeys(("RED", "GREEN", "BLUE", "GRAY", "NORMAL", "BOLD"), "")
    return {
        "WMCore.Configuration": classes,
        "CRABAPI": _exceptions("CRABAPI", "APIException", ["BadArgumentException"]),
        "CRABAPI.RawCommand": raw_command,
        "CRABClient.Configuration": classes,
        module: errors,
        "CRABClient.ClientUtilities": {"LOGLEVEL_MUTE": MUTE, "colors": type("colors", (), colors)},
        "CRABClient.UserUtilities": {
            "config": config,
            "ClientException": errors["ClientException"],
            "Configuration": Configuration,
            **dict.fromkeys(("getUsername", "getUsernameFromCRIC", "getUsernameFromSiteDB"), _username),
            "setConsoleLogLevel": _set_level,
            "getConsoleLogLevel": lambda: logging.getLogger(LOGGER).level or logging.INFO,
        },
    }


def install(raw_command: dict[str, Any]) -> None:
    """Put the stand-ins into sys.modules. `raw_command` holds the functions of CRABAPI.RawCommand."""
    crab_modules.install(_members(raw_command))
