"""An S3 server on loopback: moto, or SeaweedFS if TEST_SEAWEEDFS names its program `weed`."""

import json
import os
import sys
from contextlib import suppress

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from worker.stack.children import Child, free_port

KEY, SECRET = "test-key", "test-secret"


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
        port = free_port()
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
