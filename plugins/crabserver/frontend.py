"""The front end that stands behind crabserver."""

from typing import Any

from worker.contracts.frontend import FrontEnd
from worker.errors import Refuse


class Crabserver(FrontEnd):
    def receive(self, record: dict[str, Any], request_id: str | None) -> str:
        raise Refuse("Task records are not taken yet.")
