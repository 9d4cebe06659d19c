"""The app that `celery -A worker worker` and `celery -A worker flower` find."""

import logging
import sys
from typing import Any

from celery import signals

from worker import logs
from worker.engine import tasks
from worker.engine.app import keep_messages_in_a_full_redis, survive_redis_restarts
from worker.engine.heartbeat import Heartbeat
from worker.engine.housekeeper import KeepHousekeeper
from worker.engine.startup import check_plugins
from worker.errors import TaskWorkerError
from worker.monitoring import flower
from worker.services import Services
from worker.settings.loading import load_settings

try:
    services = Services(load_settings(), in_worker=True)
    check_plugins(services)
    app = services.dispatcher.app
except TaskWorkerError as error:
    sys.exit(f"taskworker: {error}")

app.set_default()
flower.set_defaults(app, services.settings)
Heartbeat.services = services
app.steps["worker"].update((KeepHousekeeper, Heartbeat))
tasks.register_steps(app, services)
tasks.register(app, lambda: services)
survive_redis_restarts()
keep_messages_in_a_full_redis()


def _set_up_logging(loglevel: int | None = None, **_: Any) -> None:
    logs.configure(services.settings.log_level, loglevel or logging.WARNING, services.store.append_log)


signals.setup_logging.connect(_set_up_logging)
