"""The engine of crab-taskworker. `celery -A worker` finds the app in worker.celery."""
