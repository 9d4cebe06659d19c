"""Everything that a process talks to, made when it is first needed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from worker.errors import Fail, Retry, SettingsError
from worker.model.base import read_only
from worker.settings import Settings

if TYPE_CHECKING:
    from redis import Redis

    from worker.condor.gateway import Gateway
    from worker.contracts.services import CanBeUnused, Kind
    from worker.contracts.storage import ArtifactStore
    from worker.engine.commands import Commands
    from worker.engine.dispatch import Dispatcher
    from worker.schedds.directory import Directory
    from worker.store.schedds import ScheddStats
    from worker.store.space import FreeSpace
    from worker.store.tasks import TaskStore

T = TypeVar("T")
H = TypeVar("H", bound="CanBeUnused")


class Services:
    """Imports are deferred, so that `taskworker status` loads neither Celery nor HTCondor."""

    def __init__(self, settings: Settings, *, offline: bool = False, in_worker: bool = False) -> None:
        self.settings = read_only(settings)
        self.offline = offline
        """A dry run: neither Redis nor the pool may be used."""
        self.in_worker = in_worker
        self._plugins: dict[tuple[str, str], Any] = {}

    def plugin(self, kind: "Kind[T]", name: str) -> T:
        from worker.contracts.base import Plugin

        if (kind.group, name) not in self._plugins:
            make: Any = kind.load(name)
            self._plugins[kind.group, name] = make(self) if issubclass(make, Plugin) else make()
        return cast(T, self._plugins[kind.group, name])

    def hooks(self, kind: "Kind[H]") -> Mapping[str, H]:
        """Return the hooks of a kind that are in use, in order of name."""
        names = sorted(kind.entries().keys() - set(self.settings.hooks.disabled))
        return {name: hook for name in names if (hook := self.plugin(kind, name)).in_use()}

    def as_the_workers(self) -> "Services":
        """Return services on the same connection, with the settings that the workers have published."""
        from worker.store.workers import workers_settings

        theirs = Services(workers_settings(self.redis, self.settings))
        theirs.redis, theirs.store = self.redis, self.store
        return theirs

    @cached_property
    def redis(self) -> "Redis":
        """Replies are bytes. Every key of ours is named in worker.store.keys."""
        from worker.store.connection import connect

        if self.offline:
            raise Fail("A dry run does not use Redis.")
        return connect(self.settings)

    @cached_property
    def store(self) -> "TaskStore":
        from worker.store.replicas import Replicas
        from worker.store.tasks import TaskStore

        return TaskStore(self.redis, Replicas(self.redis, self.settings.storage))

    @cached_property
    def stats(self) -> "ScheddStats":
        from worker.store.schedds import ScheddStats

        return ScheddStats(self.redis, self.settings.schedds)

    @cached_property
    def artifacts(self) -> "ArtifactStore":
        from worker.store.artifacts import open_store

        store = open_store(self.settings.artifacts_url or str(self.settings.home_path / "artifacts"))
        if self.settings.redis_url and not self.offline:
            store.on_full = lambda size: self.room.note_refused(size)
        return store

    @cached_property
    def room(self) -> "FreeSpace":
        from worker.store.space import FreeSpace

        return FreeSpace(self.redis, self.settings)

    @cached_property
    def condor(self) -> "Gateway":
        from worker.condor.gateway import Gateway

        return Gateway(self.settings, lambda: self.stats, lambda schedd: self.directory.location(schedd))

    @cached_property
    def directory(self) -> "Directory":
        from worker.schedds.directory import Directory

        return Directory(self.settings, self.redis, self.condor)

    @cached_property
    def dispatcher(self) -> "Dispatcher":
        from worker.contracts.registry import ACTIONS
        from worker.engine.dispatch import Dispatcher

        return Dispatcher(self.settings, self.store, partial(self.plugin, ACTIONS), in_worker=self.in_worker)

    @cached_property
    def commands(self) -> "Commands":
        from worker.engine.commands import Commands
        from worker.settings.published import is_undecided
        from worker.store.workers import workers_settings

        def deciding() -> Settings:
            return self.settings if self.in_worker else workers_settings(self.redis, self.settings)

        def check_sites(whitelist: Sequence[str], blacklist: Sequence[str]) -> None:
            from worker.sites.site_lists import check_site_lists  # slow, and seldom needed

            if self.in_worker:
                check_site_lists(self, whitelist, blacklist)
            elif not is_undecided(settings := deciding()):
                # the site catalogue may be reachable only from the workers
                with suppress(Retry, SettingsError):
                    check_site_lists(Services(settings), whitelist, blacklist)

        return Commands(self.settings, self.store, self.dispatcher, check_sites, self.room, deciding)
