"""The front end that a task came from."""

from worker.api import LOCAL, Context, FrontEnd
from worker.contracts.registry import FRONTENDS


def front_end_of(context: Context) -> FrontEnd | None:
    origin = context.request.origin
    return None if origin == LOCAL else context.services.plugin(FRONTENDS, origin)
