"""Lets `run` try a task that was written for the grid on the local pool."""

from fnmatch import fnmatchcase

from worker.model.base import replace
from worker.model.dataset import some_of
from worker.model.request import TaskRequest
from worker.stack.slots import LOCAL_SITES


def without_grid_sites(request: TaskRequest) -> TaskRequest:
    """Drop the grid's sites from a task's site lists, so that `run` can try it on the local pool.

    CRAB demands a whitelist with userInputFiles, so even a task with local files often names such sites.
    """
    from worker.condor.extra_jdl import desired_sites  # loads the bindings

    sites = request.sites
    lines = {line: desired_sites(line) for line in request.extra_jdl}
    dropped = [line for line, names in lines.items() if names and all(map(_is_elsewhere, names))]
    named = (*sites.whitelist, *sites.blacklist, *(name for line in dropped for name in lines[line]))
    elsewhere = set(filter(_is_elsewhere, named))
    if not elsewhere:
        return request
    whitelist, blacklist = (
        tuple(entry for entry in entries if entry not in elsewhere)
        for entries in (sites.whitelist, sites.blacklist)
    )
    warning = f"The jobs run on this machine, so the task's sites {some_of(elsewhere)} have no effect."
    return replace(
        request,
        sites=replace(sites, whitelist=whitelist, blacklist=blacklist),
        extra_jdl=tuple(line for line in request.extra_jdl if line not in dropped),
        warnings=(*request.warnings, warning),
    )


def _is_elsewhere(entry: str) -> bool:
    """A name with _XX_, as the local sites have, is kept, so that a typing mistake in it is refused."""
    return "_xx_" not in entry.lower() and not any(fnmatchcase(site.name, entry) for site in LOCAL_SITES)
