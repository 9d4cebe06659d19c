"""Child processes and their ports on a busy machine."""

import signal
import socket

from worker.stack.children import Child, free_port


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
