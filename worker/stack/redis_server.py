"""A private Redis: on loopback, with a password, and with every write on disk before it is acknowledged."""

import secrets
import shutil
from pathlib import Path

from redis import Redis, RedisError

from worker.errors import Fail
from worker.stack.children import Child, free_port, write_private


class RedisServer(Child):
    def __init__(self, folder: Path) -> None:
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        if program is None:
            raise Fail("redis-server is not installed. Run `apt-get install redis-server`, or set redis_url.")
        folder.mkdir(parents=True, exist_ok=True)
        port, password = free_port(), secrets.token_hex(16)
        write_private(
            folder / "redis.conf",
            f'bind 127.0.0.1\nport {port}\nrequirepass {password}\nsave ""\n'
            "appendonly yes\nappendfsync always\nmaxmemory-policy noeviction\n",
        )
        self.url = f"redis://:{password}@127.0.0.1:{port}/0"
        super().__init__(
            "Redis", [program, str(folder / "redis.conf"), "--dir", str(folder)], folder / "redis.log"
        )

    def answers(self) -> bool:
        try:
            with Redis.from_url(self.url, retry=None) as redis:
                return bool(redis.ping())
        except RedisError:
            return False
