"""An S3 server on loopback: moto, or SeaweedFS if TEST_SEAWEEDFS names its program `weed`."""

import json
import os
import sys
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from worker.stack.children import Child, free_port

KEY, SECRET = "test-key", "test-secret"
_OVER_QUOTA = b"<Error><Code>QuotaExceeded</Code><Message></Message></Error>"


def _seaweedfs(program, folder, port):
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = [
        f"-{part}.port{kind}={free_port()}"
        for part in ("master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports += [f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"]
    options = ["-ip=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=20"]
    return [program, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json", *options, *ports]


class S3Server(Child):
    url = "s3://taskworker/artifacts"

    def __init__(self, folder):
        self.port = port = free_port()
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        if program := os.environ.get("TEST_SEAWEEDFS"):
            command = _seaweedfs(program, folder, port)
        super().__init__("The S3 server", command, folder / "s3.log")
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.variables["AWS_ENDPOINT_URL"],
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=Config(retries={"total_max_attempts": 1}),
        )
        self.wait_until(self._make_bucket)

    def _make_bucket(self):
        with suppress(BotoCoreError, ClientError):
            return self.client.create_bucket(Bucket="taskworker")

    def objects(self):
        return [item["Key"] for item in self.client.list_objects_v2(Bucket="taskworker").get("Contents", [])]


class _OldGateway(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        if any("checksum" in name.lower() or name.lower() == "x-amz-trailer" for name in self.headers):
            self.send_error(400)
            return
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "PUT" and self.server.quota is not None:
            stored = self.server.behind.client.list_objects_v2(Bucket="taskworker", Prefix="quota/")
            if sum(item["Size"] for item in stored.get("Contents", [])) + len(body) > self.server.quota:
                self.send_response_only(403)
                self.send_header("Content-Length", len(_OVER_QUOTA))
                self.end_headers()
                self.wfile.write(_OVER_QUOTA)
                return
        with closing(HTTPConnection("127.0.0.1", self.server.behind.port)) as s3:
            s3.request(self.command, self.path, body, dict(self.headers))
            reply = s3.getresponse()
            content = reply.read()
        self.send_response_only(reply.status)
        length = reply.getheader("Content-Length", len(content))
        for name, value in {**dict(reply.getheaders()), "Content-Length": length}.items():
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


@contextmanager
def old_gateway(behind, authority, quota=None):
    """Yield the variables for an HTTPS front that, like an older Ceph, rejects S3's newer checksums.

    `quota` limits the bytes under the prefix quota/.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _OldGateway) as front:
        tls = authority.server_context(authority.server(), require_client=False)
        front.quota = quota
        front.behind, front.socket = behind, tls.wrap_socket(front.socket, server_side=True)
        threading.Thread(target=front.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield {
                "AWS_ENDPOINT_URL": f"https://127.0.0.1:{front.server_port}",
                "AWS_CA_BUNDLE": str(authority.ca_file),
            }
        finally:
            front.shutdown()
