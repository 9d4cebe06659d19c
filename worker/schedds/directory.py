"""The schedds' ads from the collectors. A copy in Redis is used while a collector is down."""

from typing import cast

from redis import Redis

from worker import clock
from worker.contracts.condor import Gateway, Listing
from worker.errors import Retry
from worker.model.ads import Ad
from worker.model.base import dump, load, replace
from worker.settings import Settings
from worker.settings.core import ScheddSettings
from worker.store import keys

_LOCATION = ("Name", "Machine", "MyAddress", "CondorVersion", "RemoteCondorSetup")
_ATTRIBUTES = (
    *_LOCATION,
    *("CMSGWMS_Type", "IsOK", "StartSchedulerUniverse", "MaxRunningSchedulerJobsPerOwner"),
    *("DetectedMemory", "TotalFreeMemoryMB", "MaxJobsRunning", "TotalRunningJobs", "TotalIdleJobs"),
    *("TotalHeldJobs", "TotalSchedulerJobsRunning", "TransferQueueMaxUploading", "TransferQueueNumUploading"),
)


def is_ours(ad: Ad, settings: ScheddSettings) -> bool:
    return ad["Name"] in settings.weights if settings.weights else ad.get("CMSGWMS_Type") == "crabschedd"


class Directory:
    def __init__(self, settings: Settings, redis: Redis, condor: Gateway) -> None:
        self._redis = redis
        self._condor = condor
        self._collector = settings.collector
        self._settings = settings.schedds

    def schedds(self, collector: str | None = None) -> dict[str, Ad]:
        """Return the ads of the schedds that we may use. Raises Retry if no recent answer can be had."""
        listing = self.copy(collector)
        now = clock.now()
        # ReadCollectors normally refreshes the copy, so that no step waits for a silent collector.
        patience = self._settings.collector_refresh_s + 2 * self._settings.call_deadline_s
        if listing is None or not listing.ads or now - listing.asked > patience:
            listing = self.refresh(collector)
        if now - listing.answered > self._settings.collector_copy_s:
            raise Retry(f"The collector has not answered for {(now - listing.answered) / 60:.0f} minutes.")
        return listing.ads

    def refresh(self, collector: str | None = None) -> Listing:
        """Ask the collector; if it does not answer, return the last copy."""
        copy = self.copy(collector)
        try:
            found = self._condor.schedd_ads(_ATTRIBUTES, collector)
        except Retry:
            if copy is None:
                raise
            listing = replace(copy, asked=clock.now())
        else:
            ads = {ad["Name"]: ad for ad in found if self.is_ours(ad)}
            listing = Listing(ads=ads, answered=clock.now(), asked=clock.now())
            # A collector that has just restarted knows no schedd yet.
            if not ads and copy:
                listing = replace(copy, asked=clock.now())
        pipeline = self._redis.pipeline()
        pipeline.set(self._key(collector), dump(listing))
        for name, ad in listing.ads.items():
            pipeline.hset(keys.LOCATIONS, name, dump({key: ad[key] for key in _LOCATION if ad.get(key)}))
        pipeline.execute()
        return listing

    def location(self, schedd: str) -> Ad | None:
        """Return where a schedd was last seen, however long ago: its DAGs must still be followed."""
        data = cast(bytes | None, self._redis.hget(keys.LOCATIONS, schedd))
        return load(data, Ad) if data else None

    def listed(self) -> list[str]:
        """Return the schedds in the stored copies, without asking anybody."""
        copies = map(self.copy, (None, *self._settings.other_collectors))
        return sorted({name for copy in copies if copy for name in copy.ads})

    def is_ours(self, ad: Ad) -> bool:
        return is_ours(ad, self._settings)

    def copy(self, collector: str | None) -> Listing | None:
        data = cast(bytes | None, self._redis.get(self._key(collector)))
        return load(data, Listing) if data else None

    def _key(self, collector: str | None) -> str:
        return keys.collector(collector or self._collector)
