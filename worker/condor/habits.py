"""Carries out the extraJDL lines that say what a key says, and tells of those that have no effect."""

import math
import re
from collections.abc import Callable, Iterator

from worker.condor import vocabulary
from worker.condor.extra_jdl import Line, attribute_of, user_commands, user_lines
from worker.errors import Refuse, quoted
from worker.model.base import replace
from worker.model.jobs import Resources
from worker.model.request import TaskRequest
from worker.settings import Settings

_AMOUNT = re.compile(r"([0-9]{1,15}(?:\.[0-9]{0,15})?) *(?:([KMGT])i?B?)?", re.IGNORECASE)
_FOR_CERN_BATCH = ("my.jobflavour", "my.maxruntime")


def with_lines_as_keys(
    request: TaskRequest, settings: Settings, check_limits: Callable[[Resources], object]
) -> TaskRequest:
    """Return the request as its lines change it, or raise Refuse. A second call changes nothing more."""
    lines = user_lines(request, settings)
    commands = user_commands(request, settings)
    keys = {line.name: line for line in lines if not line.is_written and line.name in vocabulary.KEYS}
    resources = replace(
        request.resources, **{vocabulary.KEYS[name].field: _number(line) for name, line in keys.items()}
    )
    if keys:
        try:
            check_limits(replace(resources, runtime_min=1))  # no line sets the run time
        except Refuse as error:
            named = " and ".join(quoted(line.source, 200) for line in keys.values())
            raise Refuse(f"With {named} in extraJDL: {error}") from None
    output = request.output
    if attribute_of(commands, "CRAB_NoWNStageout"):
        output = replace(output, transfer_outputs=False, save_logs=False)
    warnings = [warning for line in lines for warning in _words_on(line)]
    if attribute_of(commands, "CRAB_StageoutPolicy") not in (None, "remote"):
        warnings.append(
            'CRAB_StageoutPolicy has no effect: jobs always write straight to Site.storageSite ("remote").'
        )
    return replace(
        request,
        resources=resources,
        output=output,
        raise_limits=request.raise_limits and attribute_of(commands, "CRAB_RaiseLimits") is not False,
        warnings=tuple(dict.fromkeys((*request.warnings, *warnings))),
    )


def _number(line: Line) -> int:
    if line.name == "request_memory" and (amount := _AMOUNT.fullmatch(line.text)):
        return math.ceil(float(amount[1]) * 1024.0 ** ("KMGT".index((amount[2] or "M").upper()) - 1))
    if re.fullmatch(r"-?[0-9]{1,15}", line.text):
        return int(line.text)
    raise Refuse(
        f"The extraJDL line {quoted(line.source, 200)} is refused: only a plain number can be held to the "
        f"limits. Give one, or use {vocabulary.KEYS[line.name].key}."
    )


def _words_on(line: Line) -> Iterator[str]:
    name, opening = line.name.lower(), f"The extraJDL line {quoted(line.source, 200)}"
    if name in _FOR_CERN_BATCH:
        yield f"{opening} only labels the jobs. Their run time is JobType.maxJobRuntimeMin."
    elif line.is_written:
        return
    elif name in vocabulary.KEYS:
        yield f"{opening} takes the place of {vocabulary.KEYS[name].key}."
    elif name in vocabulary.RUN_TIMES:
        yield f"{opening} has no effect, as under CRAB. Use JobType.maxJobRuntimeMin."
    else:
        yield f"{opening} has no effect, as under CRAB. To set an attribute, put + in front."
