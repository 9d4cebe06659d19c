"""Writes and reads task files, with no server."""

import tarfile

from tests.support.cmsenv import write_files
from worker.client.submit import read_each
from worker.engine.admission import admitted
from worker.errors import Refuse, SettingsError
from worker.planning import read_task, scratch_artifacts
from worker.reading import convert
from worker.settings import Settings

HEAD = "from WMCore.Configuration import Configuration\nconfig = Configuration()\n"
ANALYSIS = """\
config.section_("JobType").scriptExe = "job.sh"
config.section_("Data").userInputFiles = ["/store/a.root"]
config.Data.splitting, config.Data.unitsPerJob = "FileBased", 1
config.section_("Debug")
"""


def write_config(folder, lines=""):
    """Write a crabConfig.py that works, with `lines` from its seventh line on."""
    write_files(folder, {"crabConfig.py": HEAD + ANALYSIS + lines, "job.sh": "true"})
    return folder / "crabConfig.py"


def read(path, **settings):
    with scratch_artifacts() as (artifacts, _):
        return read_task(path, convert(settings, Settings), artifacts)


def sandbox_of(path):
    """Return each file's content, or where it leads if it is a symlink."""
    with scratch_artifacts() as (artifacts, folder):
        request = read_task(path, Settings(), artifacts)
        with tarfile.open(folder / request.sandbox) as tar:
            return {m.name: m.linkname or tar.extractfile(m).read() for m in tar if not m.isdir()}


def refusal_by(function, *arguments):
    """Return the message with which a call is refused. For calls in another process."""
    try:
        function(*arguments)
    except (Refuse, SettingsError) as error:
        return str(error)
    raise AssertionError("It was accepted.")


def read_with_paths(task, settings, artifacts, overrides=None):
    """Return a task's request as the commands read it, and the paths that it names."""
    request, paths = read_each(task, settings, artifacts, lambda *read: read, overrides=overrides)[""]
    return admitted(request, settings), paths
