"""Ranks on two rclone mounts of one folder of a bucket.

Such a mount has neither durable writes nor current listings. By default a file takes only writes in
order, on one descriptor. With `--vfs-cache-mode writes` it is uploaded seconds after fsync and
close have returned. In both modes a listing is kept for minutes, and no call refreshes it. So
whatever writes, or looks for the newest checkpoint, is refused with the bucket's own URL. A
checkpoint that is named can be read.
"""

import contextlib
import dataclasses
import os
import secrets
import warnings

import pytest
from file_systems import rclone, require
from hosts import HF, Job, error_of, export, load, resume, save, state_at, train

import shardkeep as sk
from tools.minio import serving

MODES = {"default": [], "cached writes": ["--vfs-cache-mode", "writes"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    require("rclone", "fusermount3")
    with serving(tmp_path_factory.mktemp("minio")) as server:
        yield server


@dataclasses.dataclass
class Bucket:
    """A new folder of the bucket."""

    server: object
    prefix: str
    mounts: list

    def __truediv__(self, name):
        return f"s3://checkpoints/{self.prefix}/{name}"

    def keys(self):
        found = self.server.client().list_objects_v2(Bucket="checkpoints", Prefix=self.prefix)
        return [entry["Key"] for entry in found.get("Contents", [])]


@pytest.fixture(params=MODES)
def bucket(server, tmp_path, request):
    # mountinfo escapes the space.
    prefix = f"team a/{secrets.token_hex(4)}"
    mounts = [tmp_path / "first", tmp_path / "second"]
    with contextlib.ExitStack() as stack:
        for point in mounts:
            options = MODES[request.param]
            stack.enter_context(rclone(server, f"checkpoints/{prefix}", point, *options))
        yield Bucket(server, prefix, mounts)


@pytest.fixture
def job(shared, bucket):
    with Job(shared, bucket.mounts) as job:
        job.run(lead_to, bucket.server.environment())
        yield job


def lead_to(settings):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(settings)


def save_in_the_background(path, step):
    # A failure in the background is also announced.
    warnings.simplefilter("ignore")
    sk.async_save(state_at(step), path).result()


def save_without_resuming(root, step):
    warnings.simplefilter("ignore")
    with sk.Checkpointer(root, quiet=True) as checkpointer:
        checkpointer.save(state_at(step), step)


def assert_refused(errors, url):
    for kind, message in errors:
        assert kind is sk.UnsupportedError, message
        assert "rclone" in message
        assert url in message


@pytest.mark.parametrize(
    ("write", "name", "options"),
    [
        (save, "new/checkpoint", {}),
        (save_in_the_background, "checkpoint", {}),
        (save_without_resuming, "run", {}),
        (export, "model.safetensors", {}),
        (export, "published", HF),
    ],
    ids=["save", "async_save", "run", "file", "hf"],
)
def test_a_write_is_refused_before_the_first_byte(job, bucket, shared, write, name, options):
    assert_refused(job.run(error_of, write, shared / name, 1, **options), bucket / name)
    assert job.run(os.listdir, shared) == [[], []]
    assert bucket.keys() == []


def test_an_overwrite_and_a_pruning_are_refused_and_remove_nothing(job, bucket, shared):
    job.run(save, bucket / "c", 1)
    job.run(train, bucket / "run", 2)
    before = bucket.keys()
    assert_refused(job.run(error_of, save, shared / "c", 2, overwrite=True), bucket / "c")
    assert_refused(job.run(error_of, sk.prune, shared / "run", keep_last=1), bucket / "run")
    assert bucket.keys() == before


def test_the_url_follows_a_bind_mount_of_a_folder(job, bucket, shared):
    job.run(save, bucket / "inner/c", 1)
    with Job(shared, [mount / "inner" for mount in bucket.mounts]) as inner:
        assert_refused(inner.run(error_of, save, shared / "d", 2), bucket / "inner/d")


def test_a_resume_does_not_start_afresh_on_an_old_listing(job, bucket, shared):
    assert job.run(os.listdir, shared) == [[], []]
    job.run(train, bucket / "run", 1)
    assert_refused(job.run(error_of, resume, shared / "run"), bucket / "run")


@pytest.mark.parametrize("newest_of", [resume, load])
def test_an_old_listing_does_not_lead_to_an_older_step(job, bucket, shared, newest_of):
    job.run(train, bucket / "run", 1)
    listings = job.run(os.listdir, shared / "run")
    job.run(train, bucket / "run", 1)
    assert job.run(os.listdir, shared / "run") == listings
    assert_refused(job.run(error_of, newest_of, shared / "run"), bucket / "run")


def test_what_is_named_can_be_loaded(job, bucket, shared):
    job.run(save, bucket / "c", 1)
    job.run(export, bucket / "model.safetensors", 2)
    job.run(export, bucket / "published", 3, **HF)
    job.run(save_without_resuming, bucket / "run", 4)
    (entry,) = job.run(sk.list_checkpoints, bucket / "run")[0]
    for step, name in enumerate(["c", "model.safetensors", "published", f"run/{entry.name}"], 1):
        assert job.run(load, shared / name) == [step, step]


def test_the_url_does_what_the_mount_cannot(job, bucket):
    for step in (1, 2):
        job.run(save, bucket / "c", step, overwrite=True)
        assert job.run(load, bucket / "c") == [step, step]
    assert job.run(train, bucket / "run", 3, keep_last=2) == [0, 0]
    assert job.run(resume, bucket / "run") == [3, 3]
    assert [info.step for info in job.run(sk.list_checkpoints, bucket / "run")[0]] == [2, 3]
