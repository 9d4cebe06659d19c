"""The events from which Flower learns all that it shows."""

import threading
from contextlib import suppress

from tests.support.waiting import eventually


def celery_events(service):
    """Return a list that fills with them, until Redis goes away."""
    app, events = service.services.dispatcher.app, []

    def capture():
        # With a timeout it would subscribe anew after each silence, and miss what is sent meanwhile.
        with suppress(Exception), app.connection() as connection:
            app.events.Receiver(connection, handlers={"*": events.append}).capture()

    threading.Thread(target=capture, daemon=True).start()
    eventually(lambda: events, "a heartbeat")
    return events
