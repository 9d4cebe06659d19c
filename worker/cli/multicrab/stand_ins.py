"""The modules of CRAB's client that scripts import, as far as they have a meaning here."""

import getpass
import logging
import sys
from types import ModuleType
from typing import Any

from worker.cli.multicrab import calls

SECTIONS = ("General", "JobType", "Data", "Site", "User", "Debug")
_EXCEPTIONS = """TaskNotFound CachefileNotFound Config InputFileNotFound Configuration RESTCommunication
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


def _username(*_: object, **__: object) -> str:
    return getpass.getuser()


def _set_level(level: int) -> None:
    logging.getLogger(calls.LOGGER).setLevel(level)


def _exceptions(module: str, base: str, names: list[str]) -> dict[str, Any]:
    root = type(base, (Exception,), {"__module__": module})
    return {base: root, **{name: type(name, (root,), {"__module__": module}) for name in names}}


def _members() -> dict[str, dict[str, Any]]:
    module = calls.EXCEPTIONS
    errors = _exceptions(module, "ClientException", [f"{name}Exception" for name in _EXCEPTIONS.split()])
    missing = "MissingOptionException"
    errors[missing] = type(missing, (errors["ConfigurationException"],), {"__module__": module})
    classes = {
        "Configuration": Configuration,
        "ConfigSection": ConfigSection,
        "loadConfigurationFile": calls.load_configuration,
    }
    colors = dict.fromkeys(("RED", "GREEN", "BLUE", "GRAY", "NORMAL", "BOLD"), "")
    return {
        "WMCore": {},
        "WMCore.Configuration": classes,
        "CRABAPI": _exceptions("CRABAPI", "APIException", ["BadArgumentException"]),
        "CRABAPI.RawCommand": {"crabCommand": calls.crabCommand, "execRaw": calls.exec_raw},
        "CRABClient": {},
        "CRABClient.Configuration": classes,
        module: errors,
        "CRABClient.ClientUtilities": {"LOGLEVEL_MUTE": calls.MUTE, "colors": type("colors", (), colors)},
        "CRABClient.UserUtilities": {
            "config": config,
            **dict.fromkeys(("getUsername", "getUsernameFromCRIC", "getUsernameFromSiteDB"), _username),
            "setConsoleLogLevel": _set_level,
            "getConsoleLogLevel": lambda: logging.getLogger(calls.LOGGER).level or logging.INFO,
        },
    }


def install() -> None:
    """For this process only."""
    for name, members in _members().items():
        package, _, last = name.partition(".")
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members, __path__=[])
        if last:
            setattr(sys.modules[package], last, sys.modules[name])
