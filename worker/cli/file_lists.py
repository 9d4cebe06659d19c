"""`taskworker outputs --fileset` and `--lists`: the outputs as coffea and ROOT take them."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import click

from worker.cli.common import FOLDER, note, print_json, say
from worker.client.client import Client
from worker.client.fetch import write_file
from worker.client.names import is_campaign, request_name
from worker.errors import Fail, Refuse, quoted
from worker.model.dataset import some_of
from worker.results.outputs import IN_THE_STORE, Output, Outputs

XROOTD = "root://cms-xrd-global.cern.ch/"


def list_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add an option for each field of Lists."""
    options = (
        click.option(
            "--fileset", type=click.Path(dir_okay=False, path_type=Path), help="Write coffea's JSON."
        ),
        click.option(
            "--lists", type=FOLDER, help="Write a text file of names for each sample to this folder."
        ),
        click.option(
            "--only", metavar="NAME", help="Which of outputFiles to list.  [default: the ROOT file]"
        ),
        click.option("--tree", default="Events", show_default=True, help="The fileset's tree."),
        click.option("--redirector", metavar="URL", help="List stored files at this XRootD server."),
        click.option(
            "--out", type=FOLDER, help="Where to fetch files that have no path.  [default: results]"
        ),
        click.option("--partial", is_flag=True, help="Write them even if the data is not whole."),
    )
    for option in reversed(options):
        function = option(function)
    return function


@dataclass(frozen=True)
class _Sample:
    task: str
    found: Outputs
    folder: Path
    """For the outputs that must be fetched, below --out. `run` puts them there too."""


@dataclass(frozen=True)
class Lists:
    fileset: Path | None
    lists: Path | None
    only: str | None
    tree: str
    redirector: str | None
    out: Path | None
    partial: bool

    def are_wanted(self) -> bool:
        is_qualified = self.only or self.redirector or self.out or self.partial
        if is_qualified and not (self.fileset or self.lists):
            raise click.UsageError("--only, --redirector, --out and --partial need --fileset or --lists.")
        return bool(self.fileset or self.lists)

    def write(
        self, client: Client, names: Sequence[str], *, verify: bool, unmerged: bool, as_json: bool
    ) -> None:
        samples, faults = _samples(client, names, verify=verify, unmerged=unmerged)
        self._check_is_whole(faults)
        chosen = {name: self._chosen(name, one.found) for name, one in samples.items() if one.found.outputs}
        if not chosen:
            raise Fail("Nothing was written, since there is no accepted output.")
        paths = {name: self._paths(client, samples[name], files, unmerged) for name, files in chosen.items()}
        texts = {self.lists / f"{name}.txt": "\n".join(paths[name]) for name in paths} if self.lists else {}
        if self.fileset:
            fileset = {name: self._dataset(samples[name], paths[name], name not in faults) for name in paths}
            texts[self.fileset] = json.dumps(fileset, indent=1)
        for name in faults.keys() - paths.keys() if self.lists else ():
            assert self.lists
            (self.lists / f"{name}.txt").unlink(missing_ok=True)  # an earlier list would pass for today's
        for path, text in texts.items():
            try:
                write_file(path, iter([os.fsencode(text + "\n")]))
            except OSError as error:
                raise Refuse(f"{path} cannot be written: {error.strerror}.") from None
        for name, one in samples.items():
            if one.found.excluded:
                note(f"Warning: {name} is without its excluded input: {some_of(one.found.excluded, 3)}.")
        if as_json:
            print_json({"complete": not faults, "files": paths, "written": list(map(str, texts))})
        else:
            count, places = sum(map(len, paths.values())), filter(None, (self.fileset, self.lists))
            say(f"Listed {count:,} file(s) of {len(paths)} sample(s) in {' and '.join(map(str, places))}.")

    def _check_is_whole(self, faults: dict[str, str]) -> None:
        for name, why in faults.items():
            note(f"{'Warning: ' * self.partial}{name}: {why}")
        if faults and not self.partial:
            raise Fail(f"Nothing was written: {some_of(faults)} is not whole. --partial lists the rest.")

    def _chosen(self, name: str, found: Outputs) -> list[Output]:
        """Two kinds of output may hold the same events, so only the user can ask for both."""
        wanted, kinds = self.only or "*.root", {_kind(file) for file in found.outputs}
        fitting = {kind for kind in kinds if fnmatchcase(kind, wanted)}
        if not fitting or (len(fitting) > 1 and not self.only):
            raise Refuse(f"{name} has the outputs {some_of(kinds)}. Choose among them with --only.")
        return [file for file in found.outputs if _kind(file) in fitting]

    def _paths(self, client: Client, sample: _Sample, files: list[Output], unmerged: bool) -> list[str]:
        folder = (self.out or Path("results")) / sample.folder
        if kept := [file.name for file in files if file.location == IN_THE_STORE]:
            fetched = client.fetch(sample.task, folder, unmerged=unmerged)
            folder = fetched.folder
            if lacking := {folder / name for name in kept} - {*fetched.files}:
                raise Fail(
                    f"Nothing was written, as {some_of([*map(str, lacking)], 3)} could not be fetched."
                )
        paths = [
            os.path.abspath(folder / file.name)
            if file.location == IN_THE_STORE
            else self._address(file.location)
            for file in files
        ]
        if odd := next((path for path in paths if not path.isprintable()), None):
            raise Fail(f"Nothing was written, as no list can hold the name {quoted(odd, 200)}.")
        return paths

    def _address(self, location: str) -> str:
        """The location is an LFN if the settings do not give the site's address. uproot knows no davs://."""
        is_lfn = location.startswith("/store/") and not os.path.exists(location)
        if not (self.redirector or is_lfn):
            return re.sub("^dav", "http", location)
        if "/store/" not in location:
            raise Refuse(f"--redirector is for /store/ names, and an output is {quoted(location, 200)}.")
        return f"{(self.redirector or XROOTD).rstrip('/')}/{location[location.index('/store/') :]}"

    def _dataset(self, sample: _Sample, paths: list[str], is_whole: bool) -> dict[str, object]:
        about = {"task": sample.task, "complete": is_whole, "excluded_files": len(sample.found.excluded)}
        return {"files": dict.fromkeys(paths, self.tree), "metadata": about}


def _kind(file: Output) -> str:
    """Return the name that the task gave an output. A JDL job's are in a folder named after the job."""
    job = rf"{re.escape(file.job)}(_recover[0-9]+)?"
    return re.sub(rf"^{job}/|_{job}(?=(\.[^./]*)?\Z)", "", file.name, count=1)


def _samples(
    client: Client, names: Sequence[str], *, verify: bool, unmerged: bool
) -> tuple[dict[str, _Sample], dict[str, str]]:
    """Return the samples by name, and what is wrong with each that is not whole or not there."""
    samples: dict[str, _Sample] = {}
    faults: dict[str, str] = {}

    def read(task: str, folder: Path) -> _Sample:
        return _Sample(task, client.outputs(task, verify=verify, unmerged=unmerged), folder)

    def of(name: str) -> Iterator[tuple[str, _Sample | Exception]]:
        if not is_campaign(name):
            yield request_name(name), read(name, Path(request_name(name)))
            return
        campaign = name.rpartition("/")[2]
        done = client.campaign(name).each(lambda sample, task: read(task, Path(campaign, sample)))
        prefix = f"{campaign}_" if names[1:] else ""
        yield from ((prefix + sample, one) for sample, one in (done | done.errors).items())

    for name, one in (item for whole_name in names for item in of(whole_name)):
        if name in samples or name in faults:
            raise Refuse(
                f"Two of the tasks have the requestName {name}, so one list would replace the other."
            )
        if isinstance(one, Exception):
            faults[name] = str(one)
            continue
        samples[name] = one
        if one.found.problems or not one.found.complete:
            faults[name] = " ".join([*one.found.problems, one.found.verdict])
        elif not one.found.outputs:
            faults[name] = "Its jobs have kept no output."
    return samples, faults
