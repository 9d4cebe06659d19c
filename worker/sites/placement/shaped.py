"""Asks the shaper plugins for jobs' attributes and banned sites, and checks their answers."""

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

# A shaper may not set these: they decide where jobs run, and must agree with the placement.
_PLACEMENT_ATTRIBUTES = ("desired_", "required_", "crab_nownstageout", "crab_jobreleasetimeout")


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
            with _failing_for_plugin(plugin, f"the attribute {name}", settings.contact):
                if name.lower().startswith(_PLACEMENT_ATTRIBUTES):
                    raise Refuse("the task decides it. To steer jobs, give resources or banned sites.")
                items = value if isinstance(value, list | tuple) else [value]
                if not all(isinstance(item, Scalar) for item in items):
                    raise Refuse("a value is text, a number, a boolean, an Expr or a list of those.")
                check_attribute(name, value, settings.extra_jdl)
                describe({f"MY.{name}": value})
            shape.commands[f"MY.{name}"] = value
        for site in sites:
            with _failing_for_plugin(plugin, f"the ban on {site!r}", settings.contact):
                if not SITE_ENTRY.fullmatch(site):
                    raise Refuse("it is not a site's name or a pattern.")
            shape.bans[site] = (Reason("banned_site", f"the plugin {plugin} keeps these jobs from it"),)
    return shape


@contextmanager
def _failing_for_plugin(plugin: str, what: str, contact: str) -> Iterator[None]:
    """Fail the task and name the plugin. It is not a Refuse, because the user can do nothing about it."""
    try:
        yield
    except (Refuse, TypeError) as error:
        raise Fail(f"The plugin {plugin} cannot give jobs {what}: {error} Contact {contact}.") from None
