"""The engine of crab-taskworker. `celery -A worker` finds the app in worker.celery."""

import sys

from worker.moved import Forwarder

sys.meta_path.insert(0, Forwarder())
