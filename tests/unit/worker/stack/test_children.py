"""Child processes and their ports on a busy machine."""

import signal
import socket

import pytest

from worker.errors import Fail
from worker.stack import children
from worker.stack.children import Child, free_port
from worker.stack.pool import Pool


def test_a_free_port_is_not_handed_out_again_and_a_server_can_have_it():
    ports = [free_port() for _ in range(500)]
    assert len(set(ports)) == len(ports)
    socket.create_server(("127.0.0.1", ports[0])).close()


def test_stopping_a_child_that_ended_long_ago_spares_the_process_that_has_its_id_now(tmp_path):
    ended = Child("The first", ["true"], tmp_path / "log")
    ended.process.wait()
    heir = Child("The second", ["sleep", "600"], tmp_path / "log")
    ended.process.pid = heir.process.pid
    ended.stop()
    heir.stop()
    assert heir.process.returncode == -signal.SIGTERM


def test_a_pool_that_does_not_come_up_says_what_it_lacks(tmp_path, monkeypatch):
    pool = Pool(tmp_path, "DAEMON_LIST = MASTER COLLECTOR\n")
    try:
        pool.wait_until(lambda: pool.is_complete() or "has heard" in pool.lacks)
        monkeypatch.setattr(children, "START_DEADLINE_S", 0)
        with pytest.raises(Fail, match="did not start: its collector has heard from 0 of 2 schedds and 0 of"):
            pool.wait_until(pool.is_complete)
    finally:
        pool.stop()
