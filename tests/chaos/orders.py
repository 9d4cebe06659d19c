"""The tasks of a run: what each selects, what goes wrong in it, and what its user does about that."""

import itertools
import json
from dataclasses import dataclass, replace

from tests.chaos import job

OURS = 'regexp("_crab_(files|lumis|events)[0-9]", CRAB_ReqName)'
SITE = "T2_XX_Store"
UNITS_PER_JOB = {"files": 2, "lumis": 4, "events": 2}
MASKED_LUMI = 2

# Random kills rarely hit the milliseconds around the commit, so some tasks bring such a fault along.
AIMED = (
    *("crash-after-spool", "crash-after-submit", "crash-before-spool", "lost-after-spool"),
    *("lost-after-submit", "crash-after-DagmanSubmitter", "abort-before-spool"),
    "crash-after-DagmanResubmitter",
)


@dataclass(frozen=True)
class Order:
    split_by: str = "files"
    jobs: int = 1
    skips: str = "never"
    """Whether its second and its thirteenth file are skipped "once" or "always"."""
    fails: bool = False
    """Whether its first job fails at first."""
    kill_after_s: float | None = None
    mends_by: str | None = "resubmit"
    """Or "recover". With None, its user leaves it as it ends."""
    aimed: str = "none"
    stored: bool = False
    """Whether its outputs go to the storage site. All such tasks have one user and one outputDatasetTag."""
    per_slot: int = 1

    @property
    def must_complete(self):
        return bool(self.mends_by) and self.kill_after_s is None and self.skips != "always"

    def inputs(self, label):
        """Return all that the task selects, in the words of its jobs."""
        units = self.jobs * UNITS_PER_JOB[self.split_by]
        if self.split_by == "events":
            return [f"event {number + 1}" for number in range(units)]
        files = self._files(label)
        if self.split_by == "files":
            return files
        every = (f"{file} {lumi}" for file in files for lumi in job.lumis_in(file) if lumi != MASKED_LUMI)
        return list(itertools.islice(every, units))

    def _files(self, label):
        units = self.jobs * UNITS_PER_JOB[self.split_by]
        count = units if self.split_by == "files" else units // job.LUMIS_PER_FILE + 1
        return [f"/store/{label}/f{number}.root" for number in range(count)]

    def write(self, service, label):
        """Write the task file, and return its path."""
        seconds = 1 if self.kill_after_s is None else 10
        arguments = [f"label={label}", f"skips={self.skips}", f"fails={self.fails}", f"seconds={seconds}"]
        job_type = {"scriptExe": job.__file__, "scriptArgs": arguments, "outputFiles": ["out.txt"]}
        job_type["jobsPerSlot"] = self.per_slot
        per_job, files = UNITS_PER_JOB[self.split_by], self._files(label)
        if self.split_by == "events":
            job_type["eventsPerLumi"] = 1
            data = {"totalUnits": self.jobs * per_job}
        elif self.split_by == "files":
            job_type["pluginName"] = "Analysis"
            data = {"splitting": "FileBased", "totalUnits": -1, "userInputFiles": files}
        else:
            job_type["pluginName"] = "Analysis"
            data = {"splitting": "LumiBased", "totalUnits": -1}
            data |= {"catalog": "catalog.json", "lumiMask": "mask.json"}
        path = service.task(
            General={"requestName": f"{label}_{self.aimed}"},
            JobType=job_type,
            Data=data | {"unitsPerJob": per_job} | ({"outputDatasetTag": "one"} if self.stored else {}),
            Site={"storageSite": SITE} if self.stored else {},
        )
        if self.split_by == "lumis":
            catalog = [{"lfn": file, "events": 30, "lumis": {1: [*job.lumis_in(file)]}} for file in files]
            path.with_name("catalog.json").write_text(json.dumps(catalog))
            mask = {1: [[1, MASKED_LUMI - 1], [MASKED_LUMI + 1, self.jobs * per_job + 1]]}
            path.with_name("mask.json").write_text(json.dumps(mask))
        return path


def draw(rng, count, largest, aimed_share):
    """Return `count` orders in groups. Those of a group are submitted in one second."""
    groups, aimed, number = [], itertools.cycle(AIMED), 0
    while number < count:
        order = _draw_one(rng, number, largest)
        order = replace(order, aimed=next(aimed)) if rng.random() < aimed_share else order
        if number % 3 == 1:
            order = replace(order, jobs=max(order.jobs, 4), per_slot=rng.choice((2, 4, 10)))
        group = [replace(order, stored=True)] * 3 if number % 25 == 1 else [order]
        groups.append(group[: count - number])
        number += len(group)
    return groups


def _draw_one(rng, number, largest):
    """What goes wrong follows the number, so that a short run has some of everything."""
    order = Order(
        split_by=rng.choice(list(UNITS_PER_JOB)),
        jobs=rng.randint(1, max(largest // 5, 1)) if number % 10 == 5 else rng.choice((1, 1, 2)),
        mends_by=rng.choices(("resubmit", "recover", None), (5, 3, 2))[0],
        stored=rng.random() < 0.1,
    )
    if number % 50 == 10:
        return replace(order, jobs=largest, fails=True, mends_by="resubmit")
    if number % 10 == 4:
        return replace(order, jobs=2, fails=True, mends_by=(None, "recover", "resubmit")[number // 10 % 3])
    if number % 50 == 17:  # killed while some of its rounds wait
        return replace(order, jobs=largest // 2 + 10, kill_after_s=rng.uniform(5, 60))
    if number % 10 == 7:
        return replace(order, kill_after_s=rng.choice((0, rng.uniform(0, 1), rng.uniform(0, 40))))
    if number % 10 == 9 or number % 20 == 15:
        skips = "always" if number % 20 == 9 else "once"
        return replace(order, split_by=rng.choice(("files", "lumis")), skips=skips)
    return order
