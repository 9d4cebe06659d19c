"""What a user gives once for all tasks on an existing pool."""

import re

from worker.model.base import replace
from worker.model.request import AdValue, TaskRequest
from worker.settings.base import Section

_NAME = re.compile(r"\s*(?:\+|MY\.)?(\w*)", re.IGNORECASE)


class TaskDefaults(Section, frozen=True):
    """What all your tasks on an existing pool get, unless they say otherwise. The command that submits a task
    reads these, and the task keeps them."""

    ads: dict[str, AdValue] = {}
    """As a task's `[Ads]`, such as { JobFlavour = "workday" }."""
    extra_jdl: tuple[str, ...] = ()
    """As `Debug.extraJDL`, such as ["accounting_group = group_cms"]. A task's own `requirements` line
    replaces one that is given here."""
    container_image: str | None = None
    """As `JobType.containerImage`."""
    shared_disk: bool = True
    """As `Site.sharedDisk`."""


def with_task_defaults(request: TaskRequest, defaults: TaskDefaults) -> TaskRequest:
    """A name that the task sets is not taken from the defaults, whether it is in its ads or in its lines."""
    own = set(map(_name_in, (*request.ads, *request.extra_jdl)))
    image = request.payload.container_image
    return replace(
        request,
        ads={name: value for name, value in defaults.ads.items() if name.lower() not in own} | request.ads,
        extra_jdl=(*(line for line in defaults.extra_jdl if _name_in(line) not in own), *request.extra_jdl),
        payload=replace(
            request.payload, container_image=defaults.container_image if image is None else image
        ),
    )


def _name_in(line: str) -> str:
    found = _NAME.match(line)
    return found[1].lower() if found else ""
