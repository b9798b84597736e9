import dataclasses
import os
import secrets

import pytest

import shardkeep as sk
from tools.minio import serving
from tools.s3_proxy import proxying


@pytest.fixture(scope="session", autouse=True)
def server(tmp_path_factory):
    """The MinIO server, at which the AWS variables point during all the tests."""
    with serving(tmp_path_factory.mktemp("minio")) as server, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in server.environment().items():
            patch.setenv(name, value)
        yield server


@dataclasses.dataclass
class Folder:
    """A new folder of the bucket, as another tool sees it."""

    client: object
    prefix: str

    @property
    def url(self):
        return f"s3://checkpoints/{self.prefix}"

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    def names(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket="checkpoints", Prefix=f"{self.prefix}/"
        )
        return [o["Key"][len(self.prefix) + 1 :] for p in pages for o in p.get("Contents", [])]

    def uploads(self):
        every = self.client.list_multipart_uploads(Bucket="checkpoints").get("Uploads", [])
        return [upload["Key"] for upload in every if upload["Key"].startswith(self.prefix)]

    def put(self, name, data=b""):
        self.client.put_object(Bucket="checkpoints", Key=f"{self.prefix}/{name}", Body=data)

    def get(self, name):
        return self.client.get_object(Bucket="checkpoints", Key=f"{self.prefix}/{name}")[
            "Body"
        ].read()

    def begin_upload(self, name):
        self.client.create_multipart_upload(Bucket="checkpoints", Key=f"{self.prefix}/{name}")

    def copy_from(self, local, name):
        for path in local.rglob("*"):
            if path.is_file():
                self.put(f"{name}/{path.relative_to(local)}", path.read_bytes())

    def copy_to(self, local):
        for key in self.names():
            (local / key).parent.mkdir(parents=True, exist_ok=True)
            (local / key).write_bytes(self.get(key))


@pytest.fixture(scope="session")
def client(server):
    return server.client()


@pytest.fixture
def folder(client):
    return Folder(client, f"{secrets.token_hex(4)} é+&%20<x>")


@pytest.fixture
def proxy(server):
    with proxying(server.endpoint) as proxy:
        yield proxy


@pytest.fixture
def through(proxy, folder):
    """A function that gives the location of a name in `folder`, reached by way of the proxy."""

    def locate(name, patience=20, idle=1):
        store = sk.S3Store(endpoint=proxy.endpoint, idle_timeout=idle, retry_timeout=patience)
        return sk.Location(folder / name, store)

    return locate
