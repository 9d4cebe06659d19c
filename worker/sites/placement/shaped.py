"""Asks the shapers for jobs' attributes and bans, and holds their answers to the rules."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from worker.condor.extra_jdl import check_attribute
from worker.condor.writer import describe
from worker.contracts.hooks import naming_plugin
from worker.contracts.registry import SHAPERS
from worker.contracts.services import Services
from worker.errors import Fail, Refuse
from worker.model.ads import Scalar, Value
from worker.model.jobs import Resources
from worker.model.request import TaskRequest
from worker.sites.placement.site_lists import SITE_ENTRY
from worker.sites.reasons import Reason

# These decide where jobs go, and must agree with what the placement has worked out.
_PLACING = ("desired_", "required_", "crab_nownstageout", "crab_jobreleasetimeout")


@dataclass(frozen=True)
class Shaped:
    commands: dict[str, Value] = field(default_factory=dict)
    bans: dict[str, tuple[Reason, ...]] = field(default_factory=dict)


def shaped_by_hooks(services: Services, request: TaskRequest, asked: Resources) -> Shaped:
    shape, settings = Shaped(), services.settings
    for plugin, shaper in services.hooks(SHAPERS).items():
        with naming_plugin(plugin):
            attributes, banned = {**shaper.attributes(request, asked)}, shaper.banned_sites(request, asked)
            sites = [banned] if isinstance(banned, str) else list(banned)
        for name, value in attributes.items():
            with _blaming(plugin, f"the attribute {name}", settings.contact):
                if name.lower().startswith(_PLACING):
                    raise Refuse("it follows from the task. To steer jobs, give resources or banned sites.")
                items = value if isinstance(value, list | tuple) else [value]
                if not all(isinstance(item, Scalar) for item in items):
                    raise Refuse("a value is text, a number, a boolean, an Expr or a list of those.")
                check_attribute(name, value, settings.extra_jdl)
                describe({f"MY.{name}": value})
            shape.commands[f"MY.{name}"] = value
        for site in sites:
            with _blaming(plugin, f"the ban on {site!r}", settings.contact):
                if not SITE_ENTRY.fullmatch(site):
                    raise Refuse("it is no site's name or pattern.")
            shape.bans[site] = (Reason("banned_site", f"the plugin {plugin} keeps these jobs from it"),)
    return shape


@contextmanager
def _blaming(plugin: str, what: str, contact: str) -> Iterator[None]:
    """The user can do nothing about it, so it is no refusal."""
    try:
        yield
    except (Refuse, TypeError) as error:
        raise Fail(f"The plugin {plugin} cannot give jobs {what}: {error} Contact {contact}.") from None
