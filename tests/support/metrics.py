"""The service's metrics, without the exporter's process."""

from prometheus_client import CollectorRegistry

from worker.monitoring.metrics import ServiceMetrics
from worker.services import Services


def scrape(settings):
    """As an exporter would that shares nothing with the workers but Redis."""
    registry = CollectorRegistry()
    registry.register(ServiceMetrics(Services(settings)))
    return {
        (sample.name.removeprefix("taskworker_"), *sample.labels.values()): sample.value
        for family in registry.collect()
        for sample in family.samples
    }
