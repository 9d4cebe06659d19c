"""Checks a task on the user's machine as a worker will, so that mistakes are reported at once."""

from contextlib import closing, suppress
from itertools import takewhile

from redis import RedisError

from worker.contracts.artifacts import Artifacts
from worker.contracts.data import catalog_name
from worker.contracts.registry import DATA_CATALOGS, SHAPERS
from worker.engine.admission import admitted
from worker.errors import Fail, Retry, SettingsError
from worker.model.base import replace
from worker.model.request import TaskRequest
from worker.model.states import Command
from worker.planning import dry_run
from worker.settings import Settings
from worker.settings.core import ChainSettings
from worker.settings.published import is_undecided, undecided
from worker.store import workers
from worker.store.connection import connect
from worker.store.published import workers_settings

NOT_KNOWN = "No worker has published its limits yet. The task is checked when one takes it."


def judging_settings(own: Settings, *, may_start_a_worker: bool) -> Settings:
    """Return the settings of the worker that will take the task, as far as they can be known."""
    if not own.redis_url:
        return own
    try:
        with closing(connect(own)) as redis:
            if may_start_a_worker and not workers.alive(redis):
                return own
            return _without_site_plugins(workers_settings(redis, own))
    except RedisError:  # reported when the task is enqueued
        return undecided(own)


def _without_site_plugins(settings: Settings) -> Settings:
    """Keep only the built-in actions, since the workers may have other plugins, or other plugin settings."""
    ours = takewhile(ChainSettings().submit.__contains__, settings.chains.of(Command.SUBMIT))
    return replace(
        settings,
        chains=ChainSettings(submit=tuple(ours)),
        hooks=replace(settings.hooks, disabled=tuple(SHAPERS.entries())),
    )


def foreseen_warnings(request: TaskRequest, settings: Settings, artifacts: Artifacts) -> tuple[str, ...]:
    """Return the warnings that a worker will give. Raise Refuse if a worker will refuse the task."""
    request = admitted(request, settings)
    if is_undecided(settings):
        return (*request.warnings, NOT_KNOWN)
    with suppress(Retry, SettingsError, Fail):  # a service or a plugin that only the worker has
        catalog = catalog_name(request, settings)
        if catalog is None or not DATA_CATALOGS.load(catalog).remote:
            return dry_run(request, settings, artifacts).record.warnings
    return request.warnings
