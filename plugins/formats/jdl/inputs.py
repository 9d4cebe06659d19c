"""The files that JDL jobs name in InputSandbox and InputData."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from plugins.formats.jdl.jobs import Job
from plugins.formats.jdl.syntax import Description
from worker.api import JobSpec, Refuse, file_names, quoted, replace, some_of


class Inputs:
    """Finds the files in InputSandbox. The task's one sandbox holds each once, however many jobs use it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._members: dict[Path, str] = {}
        self._found: dict[str, list[Path]] = {}
        self.logical_files = False
        """Whether some job named a file in grid storage."""

    @property
    def files(self) -> dict[str, Path]:
        """The files to pack, by their names in the sandbox."""
        return {member: path for path, member in self._members.items()}

    def of(self, job: Job, executable: str) -> dict[str, str]:
        """Return the job's inputs: for each name in the job's folder, the name in the sandbox."""
        paths: dict[str, Path] = {}
        for entry in job.items("InputSandbox"):
            if entry.upper().startswith("LFN:"):
                self.logical_files = True
                continue
            if not self._find(entry):
                problem = f"names {entry[:200]}, which does not exist. Paths are relative to {self._folder}."
                raise job.refusal("InputSandbox", problem, "missing_input")
            for path in self._find(entry):
                if not path.name:
                    raise job.refusal("InputSandbox", "cannot be the root folder.")
                if paths.setdefault(path.name, path) != path:
                    problem = f"has two files named {path.name}: {paths[path.name]} and {path}."
                    raise job.refusal("InputSandbox", problem)
        # Send an Executable that lies beside the JDL file, even if InputSandbox does not list it.
        script = PurePosixPath(executable)
        inside = script.parts and not script.is_absolute() and ".." not in script.parts
        if inside and script.parts[0] not in paths and os.path.isfile(self._folder / script):
            paths[str(script)] = self._folder / script
        return {name: self._members.setdefault(path, str(len(self._members))) for name, path in paths.items()}

    def _find(self, entry: str) -> list[Path]:
        if entry not in self._found:
            typed = os.path.expanduser(entry)
            exists = os.path.exists(self._folder / typed)
            names = [typed] if exists else sorted(glob.glob(typed, root_dir=self._folder))
            self._found[entry] = [Path(os.path.normpath(self._folder / name)) for name in names]
        return self._found[entry]


_INPUT_DATA = "InputData"
_LFN_PREFIX = re.compile(r"\Alfn:", re.IGNORECASE)


class InputData:
    """Checks the files in InputData, so that a typing mistake neither loses one nor reads it twice."""

    def __init__(self, description: Description) -> None:
        self._attribute = description.get(_INPUT_DATA)
        self._for_all_jobs = {item.strip() for item in Job(description, "%j").items(_INPUT_DATA)}
        self._first_paths: dict[tuple[int, int], str] = {}
        self._first_jobs: dict[file_names.Place, tuple[JobSpec, str]] = {}
        self._repeats: set[str] = set()
        self._shared: set[str] = set()

    def checked(self, job: Job, spec: JobSpec) -> JobSpec:
        """Return `spec` with each of its files once."""
        if self._attribute is None or self._attribute.value == "":  # DIRAC writes "" for no input
            return spec
        names = [name for item in spec.files if (name := item.strip())]
        if not names:
            raise job.refusal(_INPUT_DATA, "names no file. Give one, or remove the attribute.")
        spellings: dict[str, str] = {}
        meant = [self._meant(job, name) for name in names]
        for plain, name in zip(meant, names, strict=True):
            spellings.setdefault(plain, name)
        try:
            unique, repeats = file_names.each_once(meant, "it")
        except Refuse as error:
            raise job.refusal(_INPUT_DATA, f"is refused: {error}") from None
        self._repeats.update(repeats)
        for plain in unique:
            if spellings[plain] not in self._for_all_jobs:
                self._note_reader(job, spec, plain)
        return replace(spec, files=tuple(spellings[plain] for plain in unique))

    def warnings(self) -> Iterator[str]:
        where = f"line {self._attribute.line if self._attribute else 0}: {_INPUT_DATA}"
        if self._repeats:
            yield f"{where} repeats {some_of(self._repeats, 3)}. A job gets each file once."
        if self._shared:
            yield f"{where} gives {some_of(self._shared, 3)} to several jobs."

    def _meant(self, job: Job, name: str) -> str:
        """Return the name without `LFN:`. All paths to one file on this machine give the first one seen."""
        plain = _LFN_PREFIX.sub("", name)
        path = file_names.FILE_PREFIX.sub("", plain, count=1)
        with suppress(OSError, ValueError):
            if os.path.isabs(path):
                status = os.stat(path)
                return self._first_paths.setdefault((status.st_dev, status.st_ino), plain)
        if re.search(r"%(\(\w*\))?s", plain):
            raise job.refusal(_INPUT_DATA, f"holds {quoted(name)}, whose placeholder is not defined.")
        if fault := file_names.fault_of(plain, may_exist=False):
            raise job.refusal(_INPUT_DATA, f"holds {quoted(name)}, which {fault}.")
        return plain

    def _note_reader(self, job: Job, spec: JobSpec, name: str) -> None:
        """Refuse a file that goes to two jobs with the same command. If the commands differ, only warn."""
        first, first_name = self._first_jobs.setdefault(file_names.place_of(name), (spec, name))
        if first.id == spec.id:
            return
        if first.command == spec.command:
            raise job.refusal(
                _INPUT_DATA,
                f"gives {first_name} to jobs {first.id} and {spec.id}, which run the same command.",
            )
        self._shared.add(first_name)
