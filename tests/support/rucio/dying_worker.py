"""The real worker, which dies with all its processes as soon as Rucio has taken a rule."""

import os
import signal

from plugins.data.rucio_client import RucioClient
from worker.celery import app

__all__ = ["app"]


def post(client, path, body, unpatched=RucioClient.post):
    unpatched(client, path, body)
    if path == "rules/":
        os.killpg(0, signal.SIGKILL)


RucioClient.post = post
