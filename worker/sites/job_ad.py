"""Builds the job ad that condor_submit would make. The bindings can do that only with a schedd."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import classad2

from worker.condor.extra_jdl import STRING_LITERAL, size_in
from worker.errors import Refuse, quoted
from worker.model.ads import Expr, SubmitCommands, Value
from worker.model.request import TaskRequest

MAX_EXPANDED = 100_000

SET_LATER = re.compile(
    r"owner|(os)?user|x509.*|auth.*|crab_.*|cms_.*|qdate|(cluster|proc|globaljob)id|(image|executable)size"
    r"|job(status|leaseduration)|num(job|shadow).*|enteredcurrentstatus|submit.*|condor(version|platform)",
    re.IGNORECASE,
)
"""Attributes that a job gets only from DagmanCreator or the schedd."""

_ATTRIBUTE_OF = {
    "request_cpus": "RequestCpus",
    "request_memory": "RequestMemory",
    "request_disk": "RequestDisk",
    "request_gpus": "RequestGPUs",
    "accounting_group": "AcctGroup",
    "accounting_group_user": "AcctGroupUser",
    "priority": "JobPrio",
}
_GPU_LIMITS = (
    ("gpus_minimum_capability", "Capability", ">="),
    ("gpus_maximum_capability", "Capability", "<="),
    ("gpus_minimum_memory", "GlobalMemoryMb", ">="),
    ("gpus_minimum_runtime", "MaxSupportedVersion", ">="),
)
_UNIT_OF = {"request_disk": "K", "request_memory": "M", "gpus_minimum_memory": "M"}
_REFERENCE = re.compile(r"(?<!\w)(?<!target\.)(\w++)(?!\s*\()")


def job_ad(commands: SubmitCommands, request: TaskRequest) -> Any:
    """Return a classad2.ClassAd."""
    ad = classad2.ClassAd(
        {"JobUniverse": 5, "DiskUsage": 1, "RequestDisk": 1, "CRAB_UserHN": request.user.name}
    )
    if request.data.dataset:
        ad["DESIRED_CMSDataset"] = request.data.dataset
    given = {name: _converted(name, value) for name, value in commands.items() if value is not None}
    attributes = {
        _ATTRIBUTE_OF.get(name) or name.removeprefix("MY."): value
        for name, value in given.items()
        if name in _ATTRIBUTE_OF or name.startswith("MY.")
    }
    if {"accounting_group", "accounting_group_user"} <= given.keys():
        attributes["AccountingGroup"] = f"{given['accounting_group']}.{given['accounting_group_user']}"
    conditions = [
        f"({_text(given['requirements'])})",
        "TARGET.Cpus >= RequestCpus",
        "TARGET.Memory >= RequestMemory",
    ]
    if any(name.lower() == "requestdisk" for name in attributes):
        conditions.append("TARGET.Disk >= RequestDisk")
    if "container_image" in given:
        conditions += ["TARGET.HasContainer", f"TARGET.{_support_for(str(given['container_image']))}"]
    if "request_gpus" in given and _text(given["request_gpus"]).lower() not in ("0", "undefined"):
        conditions.append("TARGET.GPUs >= RequestGPUs")
        if wanted := _gpu_conditions(given):
            attributes["RequireGPUs"] = Expr(" && ".join(wanted))
            conditions.append("countMatches(MY.RequireGPUs, TARGET.AvailableGPUs) >= RequestGPUs")
    attributes["Requirements"] = Expr(" && ".join(conditions))
    circular = _circular(attributes)
    for name, value in attributes.items():
        if name.lower() in circular:
            value = Expr("undefined")  # HTCondor finds the same, but only after a long search.
        ad[name] = _parsed(value.text) if isinstance(value, Expr) else value
    return ad


def _support_for(image: str) -> str:
    if image.startswith("docker:"):
        return "HasDockerURL"
    if image.endswith(".sif"):
        return "HasSIF"
    return "HasSandboxImage"


def _converted(name: str, value: Value) -> Value:
    """Turn a size with a unit, and a CUDA version, into the number that the ad holds."""
    if not isinstance(value, Expr):
        return list(value) if isinstance(value, tuple) else value
    if name.startswith("accounting_group"):
        return value.text
    if name in _UNIT_OF and (size := size_in(_UNIT_OF[name], value.text)) is not None:
        return min(size, 2**62)
    if name == "gpus_minimum_runtime" and (version := re.fullmatch(r"(\d{1,3})(?:\.(\d\d?))?", value.text)):
        return int(version[1]) * 1000 + int(version[2] or 0) * 10
    return Expr(re.sub(r"\$\(\w+\)", "0", value.text))


def _gpu_conditions(given: Mapping[str, Value]) -> list[str]:
    own = _text(given.get("require_gpus", ""))
    limits = [
        f"{name} {comparison} {_text(given[command])}"
        for command, name, comparison in _GPU_LIMITS
        if command in given and not re.search(rf"\b{name}\b", own, re.IGNORECASE)
    ]
    return [*limits, *([f"({own})"] if own else [])]


def _text(value: Value) -> str:
    return value.text if isinstance(value, Expr) else str(value)


@lru_cache(maxsize=256)
def _parsed(text: str) -> Any:
    # Submit descriptions are in the old syntax, in which a backslash escapes nothing but a quote mark.
    modern = STRING_LITERAL.sub(lambda string: re.sub(r'\\(?!")', r"\\\\", string[0]), text)
    try:
        return classad2.ExprTree(modern)
    except (ValueError, classad2.ClassAdException):
        raise Refuse(f"{quoted(text, 200)} is not a value that HTCondor can match on.") from None


def _circular(attributes: Mapping[str, Value]) -> set[str]:
    """Return, in lower case, the attributes that refer to themselves, directly or through others.

    Refuse chains such as A = B + B, B = C + C and so on. Their evaluation would not end, here or on a schedd.
    """
    texts = {name.lower(): value.text for name, value in attributes.items() if isinstance(value, Expr)}
    sizes: dict[str, int | None] = {}
    circular = set()

    def size_of(name: str) -> int:
        if name not in sizes:
            sizes[name] = None
            words = _REFERENCE.findall(STRING_LITERAL.sub("", texts[name]).lower())
            sizes[name] = len(texts[name]) + sum(size_of(word) for word in words if word in texts)
        if sizes[name] is None:
            circular.add(name)
        return sizes[name] or 0

    for name in texts:
        if size_of(name) > MAX_EXPANDED:
            raise Refuse(f"The extraJDL attribute {name} refers to others too often to be evaluated.")
    return circular
