"""Where a job puts its files: at the destination, or in temporary storage from where Rucio takes them."""

import os
from typing import Dict, NamedTuple

from .failure import STAGE_OUT, Failure
from .job import Job


class Destination(NamedTuple):
    site: str
    url: str
    lfn: str
    """The LFN of the job's final folder."""
    temporary_lfn: str = ""
    ending: str = ""
    """The suffix of temporary names. It is unique to this run, even if HTCondor starts one attempt twice."""

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}{self.ending}"

    def location(self, name: str) -> Dict[str, str]:
        final = {"lfn": f"{self.lfn}/{name}", "site": self.site}
        if not self.temporary_lfn:
            return final
        return {
            **final,
            "temporary_lfn": f"{self.temporary_lfn}/{name}{self.ending}",
            "pfn": self.url_of(name),
        }

    def __str__(self) -> str:
        if self.temporary_lfn:
            return f"Left at {self.site} for Rucio, which takes them to {self.lfn}/"
        return f"Stored at {self.site} in {self.lfn}/"


def destination_of(job: Job) -> Destination:
    target = job.task["stageout"]
    temporary = target["temporary"]
    folder = f"{int(job.id.rpartition('-')[2]) // 1000:04d}"
    if not temporary:
        return Destination(target["site"], f"{target['url']}/{folder}", f"{target['lfn']}/{folder}")
    if job.id in temporary["again"]:
        folder += f"/round{job.round}"
    place = temporary["places"].get(job.report["site"]) or temporary["places"].get("*")
    if not place:
        raise Failure(
            STAGE_OUT, f"No temporary storage is known for jobs at {job.report['site']}. Blacklist that site."
        )
    site, url = place
    final, waiting = f"{target['lfn']}/{folder}", f"{temporary['lfn']}/{folder}"
    return Destination(site, f"{url}/{folder}", final, waiting, f".{os.urandom(8).hex()}")
