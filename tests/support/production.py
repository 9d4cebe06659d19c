"""The files under config/, run as shipped except for their paths and ports."""

import configparser
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import httpx
from redis import Redis, RedisError

from tests.support.certificates import Authority
from tests.support.service import ROOT
from tests.support.waiting import eventually
from worker.stack.children import Child, free_port

CONFIG = ROOT / "config"
PROMTOOL = shutil.which("promtool", path=Path(sys.prefix, "bin")) or "promtool"


def localised(text):
    return text.replace("/opt/taskworker", sys.prefix).replace("/etc/taskworker", str(CONFIG / "production"))


def unit_command(name, instance=""):
    """The ExecStart line of a systemd unit."""
    unit = configparser.RawConfigParser(strict=False)
    unit.read(CONFIG / f"systemd/{name}.service")
    line = unit["Service"]["ExecStart"].replace("%i", instance).replace("%H", "test")
    return [localised(word) for word in shlex.split(line)]


class TlsRedis(Child):
    PASSWORD = "p@ss/w0rd"
    ENCODED = "p%40ss%2Fw0rd"

    def __init__(self, folder):
        self.authority = Authority(folder)
        self.port = free_port()
        identity = self.authority.server("localhost")
        shutil.copy(identity.certificate, folder / "hostcert.pem")
        shutil.copy(identity.key, folder / "hostkey.pem")
        (folder / "password.conf").write_text(f"requirepass {self.PASSWORD}\n")
        text = (CONFIG / "production/redis.conf").read_text().replace("6380", str(self.port))
        for shipped in ("/etc/redis", "/var/lib/redis"):
            text = text.replace(shipped, str(folder))
        (folder / "redis.conf").write_text(text)
        self.url = f"rediss://:{self.ENCODED}@localhost:{self.port}/0?ssl_ca_certs={self.authority.ca_file}"
        super().__init__("Redis", ["redis-server", str(folder / "redis.conf")], folder / "redis.log")
        self.wait_until(self._answers)

    def _answers(self):
        with suppress(RedisError), Redis.from_url(self.url, retry=None) as redis:
            return redis.ping()


def start_unit(service, unit, instance="", **environment):
    log = service.folder / f"worker.{unit}{instance}.log"
    child = Child(unit, unit_command(unit, instance), log, service.env | environment)
    service.workers.append(child)
    return child


def page(url, **options):
    def get():
        with suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False, timeout=60, **options)

    return eventually(get, url)
