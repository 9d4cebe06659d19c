"""CMS datasets: files and lumis from DBS, their storage from Rucio, and sites from the site catalogue."""

from collections.abc import Iterator

from plugins.data.container import ContainerLookup
from plugins.data.dbs_lookup import DbsLookup
from plugins.data.endpoints import Endpoint, finding
from plugins.data.names import CONTAINER_NAME
from plugins.data.pinning import pin
from plugins.data.rucio_client import Did
from plugins.data.settings import DataSettings
from plugins.data.tape.policy import OnTape
from plugins.data.tape.recall import with_recall
from worker.api import (
    Artifacts,
    Context,
    DataCatalog,
    DataRequest,
    Dataset,
    Finding,
    Found,
    https_client,
    usable_input,
)


class DbsCatalog(DataCatalog):
    remote = True

    def discover(self, data: DataRequest, artifacts: Artifacts) -> Found:
        name = (data.dataset or "").strip()
        with https_client(self.settings.tls, self.settings.of(DataSettings).request_deadline_s) as client:
            if container := CONTAINER_NAME.fullmatch(name):
                return ContainerLookup(data, client, self.services).found(Did(*container.groups()))
            lookup = DbsLookup(data, client, self.services)
            found = lookup.found(name)
        # Raised only after the whole lookup, so that a task which DBS's answers refuse recalls nothing.
        if lookup.to_recall:
            raise OnTape(lookup.to_recall, found)
        return found

    def provide(self, context: Context) -> Found:
        def discover() -> Found:
            try:
                return self.discover(context.request.data, context.artifacts)
            except OnTape as on_tape:
                # Raises Refuse now if the task would be refused after the recall.
                usable_input(context, on_tape.found)
                raise

        return with_recall(context, discover)

    def keep(self, context: Context, dataset: Dataset) -> list[str]:
        return pin(context, dataset)

    def findings(self) -> Iterator[Finding]:
        data = self.settings.of(DataSettings)
        endpoints = [
            Endpoint(f"dbs {name}", f"data.dbs_instances.{name}", f"{url.rstrip('/')}/serverinfo")
            for name, url in data.dbs_instances.items()
        ]
        if data.rucio_url:
            login = f"{(data.rucio_auth_url or data.rucio_url).rstrip('/')}/auth/x509"
            account = {"X-Rucio-Account": data.rucio_account}
            endpoints.append(Endpoint("rucio", "data.rucio_url", f"{data.rucio_url.rstrip('/')}/ping"))
            endpoints.append(Endpoint("rucio login", "data.rucio_auth_url and rucio_account", login, account))
            for key, own in (("recall", data.recall), ("pin", data.pin)):
                if own.enabled:
                    account = {"X-Rucio-Account": own.account}
                    endpoints.append(Endpoint(f"rucio {key}", f"data.{key}.account", login, account))
        return (finding(endpoint, self.settings) for endpoint in endpoints)
