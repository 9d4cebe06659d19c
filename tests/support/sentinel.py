"""Redis servers behind three Sentinels, from the shipped configuration with short timeouts.

with Sentinels(folder) as redis:
    service = deploy({"redis_url": redis.url})
    old = redis.kill_master()
    redis.bring_back(old)
"""

import re
import shutil
import signal
from contextlib import contextmanager, suppress
from urllib.parse import quote

from redis import Redis, RedisError

from tests.support.certificates import Authority
from tests.support.production import CONFIG
from tests.support.waiting import eventually
from worker.stack.children import Child, free_port

NAME = "taskworker"
PASSWORD, SENTINEL_PASSWORD = "p@ss/w0rd;r", "s&nt+nel;pw"


class Server(Child):
    def __init__(self, folder, port, config, client_options, *arguments):
        folder.mkdir(parents=True)
        (folder / "redis.conf").write_text(config)
        self.port = port
        self.client = Redis(port=port, socket_timeout=10, retry=None, **client_options)
        command = ["redis-server", str(folder / "redis.conf"), *arguments]
        super().__init__(folder.name, command, folder / "redis.log")

    def ask(self, *command):
        """None if it does not answer."""
        with suppress(RedisError):
            return self.client.execute_command(*command)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class Sentinels:
    def __init__(self, folder, replicas=1, *, tls=False, down_after_s=2, db=0):
        self._folder, self._tls = folder, tls
        self._host = "localhost" if tls else "127.0.0.1"
        self._client_options = {"host": self._host}
        self.servers, self.sentinels = [], []
        options = f"sentinel_password={quote(SENTINEL_PASSWORD, safe='')}"
        authority = Authority(folder)
        if tls:
            identity = authority.server("localhost")
            shutil.copy(identity.certificate, folder / "hostcert.pem")
            shutil.copy(identity.key, folder / "hostkey.pem")
            self._client_options |= {"ssl": True, "ssl_ca_certs": str(authority.ca_file)}
            options += f"&ssl_ca_certs={authority.ca_file}"
        (folder / "password.conf").write_text(f"requirepass {PASSWORD}\nmasterauth {PASSWORD}\n")
        try:
            for _ in range(1 + replicas):
                self._add_server()
            # Sentinels that start later know the replicas at once.
            eventually(lambda: self._online(self.servers[0]) == replicas, "the replicas to follow")
            for _ in range(3):
                self._add_sentinel(down_after_s)
            self.wait_until_sound()
        except BaseException:
            self.stop()
            raise
        hosts = ",".join(f"{self._host}:{sentinel.port}" for sentinel in self.sentinels)
        scheme = "rediss" if tls else "redis"
        self.url = f"{scheme}+sentinel://:{quote(PASSWORD, safe='')}@{hosts}/{NAME}/{db}?{options}"

    def _shipped(self, name, port):
        text = (CONFIG / "production" / name).read_text().replace("\n## ", "\n")
        text = re.sub(r"(?m)^tls-port \d+", f"tls-port {port}", text)
        if not self._tls:
            text = re.sub(r"(?m)^tls-.*\n", "", text).replace("\nport 0", f"\nport {port}")
        return re.sub(r"[\w-]+\.example\.org", self._host, text).replace("/etc/redis", str(self._folder))

    def _add_server(self):
        port, folder = free_port(), self._folder / f"server{len(self.servers)}"
        config = self._shipped("redis.conf", port).replace("/var/lib/redis", str(folder))
        config += "repl-diskless-sync-delay 0\nrepl-timeout 600\n"
        if self.servers:
            config += f"replicaof {self._host} {self.servers[0].port}\n"
        self.servers.append(
            server := Server(folder, port, config, self._client_options | {"password": PASSWORD})
        )
        server.wait_until(lambda: server.ask("PING"))

    def _add_sentinel(self, down_after_s):
        port, folder = free_port(), self._folder / f"sentinel{len(self.sentinels)}"
        config = self._shipped("sentinel.conf", port)
        for shipped, ours in {
            " 6380 ": f" {self.servers[0].port} ",
            "CHANGE-ME-SENTINEL": SENTINEL_PASSWORD,
            "CHANGE-ME-REDIS": PASSWORD,
            f"{NAME} 5000\n": f"{NAME} {int(down_after_s * 1000)}\n",
            f"{NAME} 30000\n": f"{NAME} 5000\n",
        }.items():
            config = config.replace(shipped, ours)
        options = self._client_options | {"password": SENTINEL_PASSWORD}
        self.sentinels.append(Server(folder, port, f"{config}dir {folder}\n", options, "--sentinel"))

    def _online(self, server):
        state = server.ask("INFO", "replication") or {}
        return sum(isinstance(one, dict) and one.get("state") == "online" for one in state.values())

    def _views(self):
        """What each living Sentinel holds of the master and of its replicas."""
        clients = [sentinel.client for sentinel in self.sentinels if sentinel.process.poll() is None]
        with suppress(RedisError):
            return [(one.sentinel_masters()[NAME], one.sentinel_slaves(NAME)) for one in clients]
        return []

    @property
    def master(self):
        """The one on which all living Sentinels agree. Waits until there is one."""

        def agreed():
            named = {(view["port"], view["flags"]) for view, _ in self._views()}
            living = (server for server in self.servers if server.process.poll() is None)
            return next((server for server in living if named == {(server.port, "master")}), None)

        return eventually(agreed, self._views)

    @property
    def replicas(self):
        master = self.master
        return [server for server in self.servers if server is not master and server.process.poll() is None]

    def wait_until_sound(self):
        """Until every living server follows the master, and the Sentinels could replace it."""

        def sound():
            wanted = len(self.replicas)
            return self._online(self.master) == wanted and all(
                view["num-other-sentinels"] == 2
                and sum(one["flags"] == "slave" and one["master-link-status"] == "ok" for one in seen)
                == wanted
                for view, seen in self._views()
            )

        eventually(sound, self._views)

    def kill_master(self, *, wait=True):
        """SIGKILL the master and return it, by default once a replica has taken its place."""
        old = self.master
        old.kill()
        if wait:
            assert self.master is not old
        return old

    def bring_back(self, server, *, wait=True):
        """Start a server on its old data. The Sentinels make a replica of it."""
        server.revive()
        if wait:
            self.wait_until_sound()

    def stop(self):
        for server in (*self.sentinels, *self.servers):
            server.kill()
            server.client.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
