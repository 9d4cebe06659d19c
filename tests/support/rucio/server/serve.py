"""Rucio's REST application behind gunicorn, on a new SQLite database. Runs in Rucio's own environment."""

import os
import signal
import ssl
import sys
import threading
import time
from pathlib import Path

import daemons
import flask
from gunicorn.app.base import BaseApplication
from jsonschema.validators import validator_for
from rucio.common import schema
from rucio.db.sqla import models, session, util
from rucio.web.rest.flaskapi.v1.main import application as rucio
from sqlalchemy import event

listener, owner, certificate, key, trusted = sys.argv[1:]
# SQLite ignores the row locks that Rucio counts on. Even a GET may write, as a login does.
one_at_a_time = threading.Lock()
# Rucio checks its own schema again before each use, which is most of the time that a write takes.
schema.validate = lambda value, rules: validator_for(rules)(rules).validate(value)


@rucio.post("/turn")
def turn():
    daemons.turn(**flask.request.json)
    return ""


def application(environ, respond):
    """In production Apache names the client. A proxy's numbered parts are left out."""
    parts = [part[0] for part in environ["gunicorn.socket"].getpeercert()["subject"]]
    short = {"commonName": "CN", "domainComponent": "DC"}
    named = [f"{short[kind]}={value}" for kind, value in reversed(parts) if not value.isdecimal()]
    with one_at_a_time:
        return rucio({**environ, "SSL_CLIENT_S_DN": ",".join(named)}, respond)


def end_with_owner():
    while Path("/proc", owner).exists():
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


def make_database():
    engine = session.get_engine()
    event.listen(engine, "connect", lambda connection, _: connection.execute("pragma synchronous=off"))
    with engine.connect() as connection:
        connection.exec_driver_sql("pragma journal_mode=wal")
    models.register_models(engine)
    util.create_base_vo()
    util.create_root_account()
    engine.dispose()


class Server(BaseApplication):
    def load_config(self):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate, key)
        tls.load_verify_locations(capath=trusted)
        tls.verify_mode = ssl.CERT_REQUIRED
        tls.verify_flags |= ssl.VERIFY_ALLOW_PROXY_CERTS
        options = {
            "bind": f"fd://{listener}",
            "threads": 8,
            "timeout": 0,
            "keepalive": 600,
            "control_socket_disable": True,
            "certfile": certificate,
            "keyfile": key,
            "ssl_context": lambda config, default: tls,
            "post_fork": lambda server, worker: threading.Thread(target=end_with_owner, daemon=True).start(),
        }
        for name, value in options.items():
            self.cfg.set(name, value)

    def load(self):
        return application


make_database()
Server().run()
