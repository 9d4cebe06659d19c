"""Finds the jobs' input files. One sandbox holds each file once, however many jobs want it."""

import glob
import os
from pathlib import Path, PurePosixPath

from plugins.formats.jdl.jobs import Job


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
