"""Names of datasets and DBS instances as users write them, and what they probably meant."""

import difflib
import re
from collections.abc import Iterable

from plugins.data.settings import DataSettings
from worker.api import Refuse

DATASET_NAME = re.compile(r"(/[A-Za-z0-9][A-Za-z0-9_.-]{0,254}){2}/[A-Z0-9][A-Z0-9_.-]{0,254}")
CONTAINER_NAME = re.compile(r"(\w[\w.-]{0,63}):((?!.*\.\.)/?\w[\w./#-]{0,499})", re.ASCII)
GLOBAL = "global"

_CMSWEB_PATH = re.compile(r"(?:dbs/)?prod/(\w+)(?:/dbsreader)?")


def not_a_dataset(field: str, name: str) -> Refuse:
    return Refuse(f"Data.{field} {name!r:.200} is not a dataset's name. {_advice(name)}")


def _advice(name: str) -> str:
    if "/store/" in name or name.endswith(".root"):
        return "Files go in Data.userInputFiles."
    if "*" in name:
        return "A task takes one dataset, without wildcards."
    # Strip what comes along when a name is pasted from DAS, or from a list of datasets.
    bare, _, block = re.sub(r"""^dataset\s*=|^block\s*=|[\s'",]""", "", name[:1000]).partition("#")
    *front, tier = [part for part in bare.split("/") if part] or [""]
    likely = "/".join(["", *front, tier.upper()])
    if likely == name or not DATASET_NAME.fullmatch(likely):
        return "One looks like /Muon0/Run2024C-v1/MINIAOD."
    return f"Did you mean {likely}?" + " Blocks go in Data.inputBlocks." * bool(block)


def nearest(name: str, known: Iterable[str]) -> str | None:
    by_lower_case = {other.lower(): other for other in sorted(known)}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.85)
    return by_lower_case[close[0]] if close else None


def is_in_rucio(dataset: str, instance: str) -> bool:
    """A USER dataset outside the global instance is not in Rucio. DBS gives the site of its blocks."""
    return not dataset.endswith("/USER") or instance == GLOBAL


def dbs_instance(wanted: str | None, settings: DataSettings) -> str:
    """Return the DBS instance that Data.inputDBS names. A URL is matched by its path, never by its host."""
    if not settings.dbs_instances:
        raise Refuse(
            "Data.inputDataset cannot be looked up, as this service has no DBS (the setting "
            "data.dbs_instances). List the files in Data.userInputFiles or Data.catalog."
        )
    path = _path_of(wanted or GLOBAL)
    # CRAB's client always sends cmsweb's path, even if the settings give this instance another URL.
    usual = _CMSWEB_PATH.fullmatch(path)
    for spelling in (path, usual[1]) if usual else (path,):
        for name, url in settings.dbs_instances.items():
            if spelling in (name.lower(), _path_of(url)):
                return name
    raise Refuse(
        f"Data.inputDBS {wanted or GLOBAL!r:.200} is not one of {', '.join(settings.dbs_instances)}."
    )


def _path_of(url: str) -> str:
    return re.sub("^https?://[^/]*", "", url.strip().lower()).strip("/")
