"""Lets `run` try a task that was written for the grid on the local pool."""

from fnmatch import fnmatchcase

from worker.model.base import replace
from worker.model.dataset import some_of
from worker.model.request import TaskRequest
from worker.stack.slots import LOCAL_SITES


def without_grid_sites(request: TaskRequest) -> TaskRequest:
    """CRAB demands a whitelist with userInputFiles, so such a task names sites that are not here."""
    sites = request.sites
    elsewhere = {
        entry
        for entry in (*sites.whitelist, *sites.blacklist)
        # A name like the local ones is a slip, and is refused as one.
        if "_xx_" not in entry.lower() and not any(fnmatchcase(site.name, entry) for site in LOCAL_SITES)
    }
    if not elsewhere:
        return request
    whitelist, blacklist = (
        tuple(entry for entry in entries if entry not in elsewhere)
        for entries in (sites.whitelist, sites.blacklist)
    )
    warning = f"The jobs run on this machine, so the site lists' {some_of(elsewhere)} have no effect."
    return replace(
        request,
        sites=replace(sites, whitelist=whitelist, blacklist=blacklist),
        warnings=(*request.warnings, warning),
    )
