from collections.abc import Sequence

from campus_rules.rules import Rules
from worker.api import Choice, Offer, ScheddPicker


class HomePicker(ScheddPicker):
    def pick(self, offers: Sequence[Offer], user: str) -> Choice:
        for offer in offers:
            if offer.name == self.settings.of(Rules).homes.get(user):
                return Choice(offer.name, f"the home of {user}")
        return Choice(min(offers, key=lambda offer: offer.dags).name, "it has the fewest DAGs")
