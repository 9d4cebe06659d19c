"""Turns what jobs ask for into the submit commands that decide where they run."""

from worker.sites.placement.profiles import Placement, Placer, Profile, place
from worker.sites.placement.site_lists import SiteRules, check_site_lists

__all__ = ["Placement", "Placer", "Profile", "SiteRules", "check_site_lists", "place"]
