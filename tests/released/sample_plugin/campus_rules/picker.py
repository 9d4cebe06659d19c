from collections.abc import Sequence

from campus_rules.rules import read_rules
from worker.contracts.picking import Choice, Offer, ScheddPicker
from worker.services import Services


class HomePicker(ScheddPicker):
    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._homes = read_rules(self.settings).homes  # a mistake stops the worker at its start

    def pick(self, offers: Sequence[Offer], user: str) -> Choice:
        for offer in offers:
            if offer.name == self._homes.get(user):
                return Choice(offer.name, f"the home of {user}")
        return Choice(min(offers, key=lambda offer: offer.dags).name, "it has the fewest DAGs")
