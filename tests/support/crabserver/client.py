"""What other programs do: crabserver pushes records, and the `crab` client reads files."""

import json
import pickle
import subprocess
import sys
from contextlib import contextmanager

from worker.stack.children import Child, free_port

_PUSH = """
import json, sys
from celery import Celery

app = Celery(broker=sys.argv[1])
for record, request_id in json.load(sys.stdin):
    app.send_task("taskworker.enqueue", args=[record], kwargs={"request_id": request_id})
assert not {"worker", "actions", "plugins"} & set(sys.modules)
"""


def push(service, *messages):
    """Send (record, request id) pairs from a process that has none of our code."""
    broker = service.services.dispatcher.app.conf.broker_url
    command = [sys.executable, "-I", "-c", _PUSH, broker]
    subprocess.run(command, input=json.dumps(messages), text=True, cwd="/", check=True, timeout=120)


def web_settings(authority):
    host, port = authority.server("web.localhost"), free_port()
    return {
        "web_url": f"https://web.localhost:{port}",
        "web_port": port,
        "web_certificate": str(host.certificate),
        "web_key": str(host.key),
    }


@contextmanager
def web_server(service):
    log = service.folder / "web.log"
    server = Child("The web server", [sys.executable, "-m", "worker", "web"], log, service.env)
    try:
        server.wait_until(lambda: "Listening" in log.read_text())
        yield
    finally:
        server.stop()
    assert "Traceback" not in log.read_text()


def curl(url, authority, proxy=None):
    """Fetch as the client does. curl itself takes *.localhost to be loopback. Return status and body."""
    identity = ["--cert", proxy, "--key", proxy] if proxy else []
    command = ["curl", "-sL", "--noproxy", "*", "--path-as-is", "--capath", authority.ca_folder, *identity]
    output = subprocess.run([*command, "-w", "%{http_code}", url], capture_output=True, timeout=120).stdout
    return int(output[-3:]), output[:-3]


def status_cache(row, authority, proxy):
    status, body = curl(f"{row['tm_user_webdir']}/status_cache.pkl", authority, proxy)
    assert (status, body[:2]) == (200, b"\x80\x02")
    content = pickle.loads(body)
    del content["nodes"]["DagStatus"]  # as the client does
    return content


def unpack_runtime_files(archive, folder):
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-xz"], input=archive, cwd=folder, check=True)
    for inner in ("CMSRunAnalysis", "TaskManagerRun", "run_and_lumis", "input_files"):
        subprocess.run(["tar", "-xzf", f"{inner}.tar.gz"], cwd=folder, check=True)
