"""A MinIO server on loopback, for the tests and the benchmarks."""

import os
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import botocore.config
import botocore.exceptions
import botocore.session

START_TIMEOUT_S = 60


@dataclass
class Server:
    endpoint: str
    access_key: str
    secret_key: str
    region: str
    certificate: Path | None
    data: Path

    def environment(self) -> dict[str, str]:
        """Returns variables that make a client ask only this server, and ignore user settings."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_SESSION_TOKEN": "",
            "AWS_REGION": self.region,
            "AWS_DEFAULT_REGION": self.region,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }

    def client(self) -> Any:
        return botocore.session.Session().create_client(
            "s3",
            region_name=self.region,
            endpoint_url=self.endpoint,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
            verify=str(self.certificate) if self.certificate else None,
            config=botocore.config.Config(proxies={}, retries={"total_max_attempts": 1}),
        )

    def empty_trash(self) -> None:
        """MinIO keeps what was deleted for five minutes, in which a benchmark can fill a disk."""
        for deleted in (self.data / ".minio.sys/tmp/.trash").iterdir():
            # The server may be deleting the same files.
            shutil.rmtree(deleted, ignore_errors=True)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _certify(folder: Path) -> Path:
    folder.mkdir(parents=True)
    certificate = folder / "public.crt"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
    names = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", str(folder / "private.key"), "-out", str(certificate)]
    subprocess.run([*request, *names, *files], check=True, capture_output=True)
    return certificate


@contextmanager
def serving(folder: Path, *, region: str = "us-east-1", tls: bool = False) -> Iterator[Server]:
    """Runs a server with its data in `folder`, fresh keys, and one bucket, `checkpoints`."""
    (folder / "data").mkdir(parents=True)
    address = f"127.0.0.1:{_free_port()}"
    server = Server(
        f"{'https' if tls else 'http'}://{address}",
        secrets.token_hex(8),
        secrets.token_hex(16),
        region,
        _certify(folder / "certs") if tls else None,
        folder / "data",
    )
    settings = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "AWS_EC2_METADATA_DISABLED": "true",
        "MINIO_ROOT_USER": server.access_key,
        "MINIO_ROOT_PASSWORD": server.secret_key,
        "MINIO_SITE_REGION": region,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_SCANNER_SPEED": "slowest",
    }
    command = ["minio", "server", "--quiet", "--address", address, "--certs-dir", "certs", "data"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=settings, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            client = server.client()
            while True:
                try:
                    client.create_bucket(Bucket="checkpoints")
                    break
                except (botocore.exceptions.ConnectionError, botocore.exceptions.ClientError):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError((folder / "log").read_text()) from None
                    time.sleep(0.1)
            yield server
        finally:
            process.kill()
