"""Imports the product once, and then forks for each command that tests/support/forks.py asks for."""

import ctypes
import gc
import os
import pkgutil
import runpy
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from importlib.metadata import distribution
from multiprocessing.connection import Connection

from worker.stack.children import PR_SET_PDEATHSIG

LIBRARIES = (
    *("celery.bin.celery", "celery.apps.worker", "celery.concurrency.prefork", "celery.worker.consumer"),
    *("celery.worker.components", "celery.app.amqp", "celery.app.control", "kombu.transport.redis"),
    "httpcore",
)
READ_THE_ENVIRONMENT = ("classad2", "htcondor2", "worker.celery")
"""They do so as they are imported, so each fork imports them itself, and all that imports them."""


def preload():
    sys.modules.update(dict.fromkeys(READ_THE_ENVIRONMENT))
    for name in LIBRARIES:
        import_module(name)
    engine = pkgutil.walk_packages(import_module("worker").__path__, "worker.")
    plugins = distribution("crab-taskworker").entry_points
    for name in (*(module.name for module in engine), *(point.module for point in plugins)):
        if not name.endswith("__main__"):
            with suppress(ImportError):
                import_module(name)
    for name in READ_THE_ENVIRONMENT:
        del sys.modules[name]


def fork():
    """The child ends with its parent."""
    if not (pid := os.fork()):
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    return pid


def serve(requests):
    """Return only in a fork, with what the test asks of it. The fork's parent reports how it ends."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with Connection(descriptors[0]) as test:
            if fork():
                continue
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if pid := fork():
                with suppress(OSError):
                    test.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                os._exit(0)
            os.setsid()
            test.send(os.getpid())
            return test.recv()
    sys.exit()


def become(arguments, environment, folder, out, err):
    for number, path in ((1, out), (2, err)):
        with open(path, "ab") as file:
            os.dup2(file.fileno(), number)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path.insert(0, folder)
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    gc.disable()
    preload()
    gc.freeze()
    gc.enable()
    become(*serve(socket.socket(fileno=int(sys.argv[1]))))
