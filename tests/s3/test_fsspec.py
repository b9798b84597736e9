"""Saves, runs and exports work on URLs that go through fsspec, and survive its drivers' faults."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import fsspec
import fsspec.asyn
import pytest
import s3fs
from checks import assert_same, counting, run_program
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from states import MIB, state_of, version_at

import shardkeep as sk


@pytest.fixture(params=["memory", "s3fs", "real folders"])
def root(request, server, folder, tmp_path):
    if request.param == "memory":
        return sk.Location(f"memory://{folder.prefix}", fsspec.filesystem("memory"))
    if request.param == "s3fs":
        return sk.Location(folder.url, s3fs.S3FileSystem(endpoint_url=server.endpoint))
    return sk.Location("top", DirFileSystem(str(tmp_path), fsspec.filesystem("file")))


def files_in(location):
    location.store.invalidate_cache()
    return location.store.find(location.url)


def test_saves_overwrite_and_load(root):
    with pytest.raises(sk.NotFoundError):
        sk.read(root / "c")
    sk.save(state_of(1, 13), root / "c")
    assert version_at(root / "c") == 1
    with pytest.raises(sk.ExistsError):
        sk.save(state_of(2), root / "c")
    sk.async_save(state_of(3), root / "c", overwrite=True).result()
    assert version_at(root / "c") == 3
    assert len(files_in(root)) == 2


def test_a_run_resumes_and_prunes(root):
    for step in 1, 2, 3:
        with sk.Checkpointer(root / "run", keep_last=2, quiet=True) as run:
            state = state_of(0)
            assert run.resume(state).step == step - 1
            assert_same(state, state_of(step - 1))
            run.save(state_of(step), step)
    assert len(files_in(root)) == 4


@pytest.mark.parametrize("kind", ["hf", "dcp", "torch"])
def test_exports(root, kind):
    state = {"a": counting(3 * MIB), "b": counting(2)}
    sk.export(state, root / "out", format=kind)
    assert_same(sk.read(root / "out"), state)
    assert not [name for name in files_in(root) if ".shardkeep" in name]


def test_a_url_alone_finds_its_file_system(tmp_path):
    sk.save(state_of(1), "memory://alone/c")
    assert version_at("memory://alone/c") == 1
    sk.save(state_of(2), f"local://{tmp_path}/c")
    assert version_at(tmp_path / "c") == 2


def test_s3fs_serves_a_build_without_the_runtime(folder, tmp_path):
    source = """
        sk._core.HAS_S3 = False
        sk.async_save({"n": torch.ones(3)}, sys.argv[1])
        assert "s3fs" in sys.modules
    """
    run_program(tmp_path, source, folder / "c")
    assert sk.read(folder / "c")["n"].sum() == 3


@pytest.mark.parametrize(
    ("url", "kind", "words"),
    [
        ("nothing://a/b", sk.UnsupportedError, "needs fsspec and its driver"),
        ("simplecache::memory://a", sk.UnsupportedError, "chained"),
        ("memory://me:hunter2@host/a", sk.ArgumentError, "password"),
        (sk.Location("memory://a", "store"), sk.ArgumentError, "not str"),
    ],
)
def test_urls_that_cannot_work_are_refused(url, kind, words):
    with pytest.raises(kind, match=words) as caught:
        sk.save({"n": 1}, url)
    assert "hunter2" not in str(caught.value)


def test_an_index_that_arrives_after_its_failure_has_its_files():
    class Slow(MemoryFileSystem):
        late = None

        def pipe_file(self, path, value, **options):
            if not path.endswith("index.pb"):
                return super().pipe_file(path, value, **options)
            Slow.late = lambda: MemoryFileSystem().pipe_file(path, value)
            raise TimeoutError("no answer")

    sk.save(state_of(1), "memory://late")
    with pytest.raises(sk.StorageError, match="no answer"):
        sk.save(state_of(2), sk.Location("memory://late", Slow()), overwrite=True)
    assert version_at("memory://late") == 1
    Slow.late()
    assert version_at("memory://late") == 2


class LikeAzure(MemoryFileSystem):
    """As in adlfs, a copy returns while it is pending, with its target empty."""

    protocol = ("memory", "abfs")
    cachable = False

    def __init__(self, outcomes):
        super().__init__()
        self.loop = fsspec.asyn.get_loop()
        self.service_client = SimpleNamespace(get_blob_client=lambda container, name: self)
        self._outcomes = iter(outcomes)
        self.makedirs("container", exist_ok=True)

    def split_path(self, path):
        return *self._strip_protocol(path)[1:].split("/", 1), None

    def cp_file(self, source, target):
        self.pipe_file(target, b"")
        self._paths = source, target
        self._statuses = iter(["pending", next(self._outcomes)])

    async def get_blob_properties(self):
        status = next(self._statuses)
        if status == "success":
            super().cp_file(*self._paths)
        return SimpleNamespace(copy=SimpleNamespace(status=status, status_description="busy"))


@pytest.mark.parametrize("outcomes", [["success"], ["failed", "success"]])
def test_an_export_waits_for_a_copy_that_is_pending(folder, outcomes):
    url = f"memory://container/{folder.prefix}/m.pt"
    sk.export(state_of(1), sk.Location(url, LikeAzure(outcomes)))
    assert version_at(url) == 1


def test_a_copy_that_keeps_failing_fails_the_export(folder):
    file = sk.Location(f"memory://container/{folder.prefix}/m.pt", LikeAzure(["failed"] * 3))
    with pytest.raises(sk.StorageError, match="failed: busy"):
        sk.export(state_of(1), file)


def test_a_missing_bucket_is_no_fresh_start(server):
    run = sk.Location("s3://absent/run", s3fs.S3FileSystem(endpoint_url=server.endpoint))
    with pytest.raises(sk.ArgumentError, match="the bucket 'absent' does not exist"):
        sk.Checkpointer(run).resume(state_of(0))


def test_an_overwrite_that_is_cut_short_in_real_folders_leaves_the_old_checkpoint(tmp_path):
    class Full(LocalFileSystem):
        def pipe_file(self, path, value, **options):
            super().pipe_file(path, value[:10], **options)
            if value:
                raise OSError("no space")

    sk.save(state_of(1), tmp_path / "c")
    with pytest.raises(sk.StorageError, match="no space"):
        sk.save(state_of(2), sk.Location("c", DirFileSystem(str(tmp_path), Full())), overwrite=True)
    assert version_at(tmp_path / "c") == 1


def test_a_foreign_file_that_is_replaced_is_never_read_in_halves(folder):
    """A safetensors file has no checksums that would reveal a mixture of two versions."""
    url = f"memory://{folder.prefix}/m.safetensors"
    old, new = {"w": counting(3 * MIB)}, {"w": counting(3 * MIB) + 1}
    lock, large_reads = threading.Lock(), itertools.count()

    class Overtaken(MemoryFileSystem):
        def cat_file(self, path, start, end):
            with lock:
                if end - start > MIB and next(large_reads) == 1:
                    sk.export(new, url, overwrite=True)
                return super().cat_file(path, start, end)

    sk.export(old, url)
    assert_same(sk.read(sk.Location(url, Overtaken())), new)


def test_a_commit_that_another_job_overtakes_has_its_files(folder):
    url = f"memory://{folder.prefix}/c"
    rivals = []

    class Slow(MemoryFileSystem):
        def pipe_file(self, path, value, **options):
            if path.endswith("index.pb"):
                (ticket,) = [name for name in self.find(url) if name.endswith(".pending")]
                rivals.append(pool.submit(sk.save, state_of(3), url, overwrite=True))
                while self.exists(ticket) and not rivals[0].done():
                    time.sleep(0.01)
                wait(rivals, timeout=0.5)
            super().pipe_file(path, value, **options)

    sk.save(state_of(1), url)
    with ThreadPoolExecutor(1) as pool, pytest.raises(sk.StorageError, match="another job"):
        sk.save(state_of(2), sk.Location(url, Slow()), overwrite=True)
    rivals[0].result()
    assert version_at(url) == 3
