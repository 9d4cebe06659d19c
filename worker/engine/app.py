"""Celery's configuration."""

from typing import Any
from urllib.parse import urlsplit

from celery import Celery

from worker.settings import Settings
from worker.store.connection import redis_url

START = "taskworker.start"
"""Sent by the command line. The worker that takes it builds the chain from its own settings."""


def make_app(settings: Settings) -> Any:
    app = Celery("taskworker", set_as_current=False)
    app.conf.update(
        broker_url=_broker_url(redis_url(settings)),
        broker_transport_options={
            "visibility_timeout": settings.engine.visibility_timeout_s,
            "unacked_restore_interval": min(5, settings.engine.visibility_timeout_s),
            "unacked_restore_throttle": 1,
            "unacked_mutex_expire": 10,
            "socket_timeout": 15,
            "socket_connect_timeout": 5,
        },
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        accept_content=["json"],
        task_ignore_result=True,
        # For taskworker.enqueue, whose message is the only copy. A repeated link is dropped at its claim.
        task_acks_late=True,
        task_reject_on_worker_lost=True,
        task_time_limit=settings.engine.step_time_limit_s,
        worker_concurrency=settings.engine.processes,
        worker_prefetch_multiplier=1,
        worker_max_memory_per_child=settings.engine.max_process_memory_mb * 1024,
        worker_send_task_events=True,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_proc_alive_timeout=60,
    )
    return app


def _broker_url(url: str) -> str:
    """kombu spells a socket differently from redis-py, and by itself would not verify a TLS server."""
    parts = urlsplit(url)
    if parts.scheme == "unix":
        return "redis+socket" + url.removeprefix("unix").replace("db=", "virtual_host=")
    if parts.scheme == "rediss" and "ssl_cert_reqs" not in parts.query:
        return f"{url}{'&' if parts.query else '?'}ssl_cert_reqs=required"
    return url
