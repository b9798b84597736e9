"""Lets the engine read and write through a file system of fsspec, such as gs:// or az://.

`_stores.resolve` makes an FsspecStore, and python/binding/fsspec_store.cc calls its methods as the
requests of an object store. This module is imported only when a path needs fsspec.
"""

import inspect
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from fsspec.asyn import sync
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.spec import AbstractBufferedFile

from shardkeep._errors import ArgumentError, Error, ExistsError, NotFoundError, StorageError

_Result = TypeVar("_Result")

# The fields of `fs.info` that change when a file is replaced, the most reliable first.
_VERSION_FIELDS = ("generation", "ETag", "etag", "mtime", "created")
_MOST_COPIES = 3
_COPY_PAUSE_S = 0.2


def _unwrapped(fs: Any, path: str = "") -> tuple[Any, str]:
    """The driver inside any DirFileSystem wrappers, and the driver's own name for `path`."""
    while isinstance(fs, DirFileSystem):
        fs, path = fs.fs, fs._join(path)
    return fs, path


def _await_azure_copy(fs: Any, target: str) -> Any:
    """Waits for a copy in Azure to end, and returns the copy's properties.

    adlfs only starts a copy, and the target is empty until the copy ends.
    """
    container, name, _ = fs.split_path(target)
    blob = fs.service_client.get_blob_client(container, name)
    while (copy := sync(fs.loop, blob.get_blob_properties).copy).status == "pending":
        time.sleep(_COPY_PAUSE_S)
    return copy


def _means_absent(error: BaseException) -> bool:
    """Whether `error` really means that a file does not exist.

    fsspec's HTTP driver raises FileNotFoundError for any failure, so the cause is checked too.
    """
    cause = error.__cause__
    failed = isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)
    failed |= getattr(cause, "status", 404) != 404
    return isinstance(error, FileNotFoundError | NotADirectoryError) and not failed


@contextmanager
def _as_storage_error(action: str, path: str, *, may_be_absent: bool = False) -> Iterator[None]:
    """Turns a driver's exception into StorageError, or into NotFoundError if `may_be_absent`."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if may_be_absent and _means_absent(error):
            raise NotFoundError(f"{path!r} does not exist") from error
        raise StorageError(f"cannot {action} {path!r}: {type(error).__name__}: {error}") from error


class FsspecUpload:
    """A file that the engine writes in order, and then either finishes or aborts."""

    def __init__(self, files: "FsspecStore", path: str, file: Any) -> None:
        self._files = files
        self._path = path
        self._file = file

    def write(self, data: bytes) -> None:
        with _as_storage_error("write", self._path):
            self._file.write(data)

    def finish(self) -> None:
        with _as_storage_error("write", self._path):
            self._file.close()

    def abort(self) -> None:
        """Discards the file. Closing a buffered file would complete its upload instead."""
        if isinstance(self._file, AbstractBufferedFile):
            self._file.closed = True
            self._file.discard()
        else:
            self._file.close()
            self._files.remove(self._path)


class FsspecStore:
    """The requests of an object store, on a file system of fsspec.

    The engine calls this from many threads. fsspec's listing cache is never trusted, since other
    ranks write to the store too.
    """

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        inner, _ = _unwrapped(fs)
        self._protocols = {inner.protocol} if isinstance(inner.protocol, str) else {*inner.protocol}
        # Object stores have the asynchronous drivers. They have no real folders, and making one
        # would make a bucket.
        self.has_folders = not inner.async_impl
        # These drivers show a file while it is half written, but can rename in one step.
        self._renames = bool(self._protocols & {"file", "sftp"})
        # Bypass the cache where the driver can. Emptying it is not enough, because another thread's
        # listing may fill it again at once.
        keywords = inspect.signature(getattr(inner, "_info", inner.info)).parameters
        self._afresh = {"refresh": True} if "refresh" in keywords else {}
        # The buckets whose existence has already been checked.
        self._buckets: set[str] = set()

    def peek(self, path: str) -> tuple[int, str]:
        """A file's size, and a version that changes when the file is replaced, or else ""."""
        with _as_storage_error("look up", path, may_be_absent=True):
            self._fs.invalidate_cache()
            info = self._fs.info(path, **self._afresh)
            if info["type"] == "directory":
                raise FileNotFoundError
            # Shardkeep's own files get no version. Their checksums reveal a replaced file, which
            # spares each read a second request.
            names = () if path.endswith((".shard", "/index.pb")) else _VERSION_FIELDS
            return int(info["size"]), next((str(info[name]) for name in names if name in info), "")

    def read(self, path: str, version: str, start: int, stop: int) -> bytes:
        """Reads a range of bytes. If the file is no longer at `version`, it counts as absent."""
        with _as_storage_error("read", path, may_be_absent=True):
            data = bytes(self._fs.cat_file(path, start=start, end=stop))
            # The drivers share no conditional read, so check the version after reading.
            if version and self.peek(path)[1] != version:
                raise FileNotFoundError
            if len(data) != stop - start:
                raise OSError(f"{len(data)} bytes came in place of {stop - start}")
            return data

    def names(self, folder: str) -> list[str]:
        """The names in a folder, after a first name "". Empty if the folder does not exist."""
        with _as_storage_error("list", folder):
            self._fs.invalidate_cache()
            try:
                entries = self._fs.ls(folder, detail=True, **self._afresh)
            except (FileNotFoundError, NotADirectoryError):
                self._check_bucket(folder)
                return []
            own = self._fs._strip_protocol(folder).strip("/")
            paths = [entry["name"].strip("/") for entry in entries]
            is_file = paths == [own] and entries[0]["type"] == "file"
            # A file is no folder, except that an object store may mark a folder with an empty
            # object.
            if is_file and (self.has_folders or entries[0]["size"]):
                return []
            return ["", *(path.rpartition("/")[2] for path in paths if path != own)]

    def put(self, path: str, data: bytes, replace: bool) -> None:
        """Writes a small file whole. Without `replace`, an existing file raises ExistsError.

        A driver that cannot create a file exclusively overwrites it instead.
        """
        with _as_storage_error("write", path):
            if replace and data and self._renames:
                draft = f"{path}.{secrets.token_hex(8)}"
                self._making_folders(path, lambda: self._fs.pipe_file(draft, data))
                self._fs.mv(draft, path)
                return
            if replace:
                self._making_folders(path, lambda: self._fs.pipe_file(path, data))
                return
            try:
                self._fs.pipe_file(path, data, mode="create")
            except FileExistsError:
                # If the driver repeated the request, the existing file is this write's own.
                if self._fs.cat_file(path) != data:
                    raise ExistsError(f"{path!r} already exists") from None
            except (TypeError, NotImplementedError):
                self._fs.pipe_file(path, data)

    def create(self, path: str) -> FsspecUpload:
        with _as_storage_error("create", path):
            file = self._making_folders(path, lambda: self._fs.open(path, "wb"))
            return FsspecUpload(self, path, file)

    def copy(self, source: str, target: str) -> None:
        """Puts the contents of `source` at `target`. The source may be gone afterwards."""
        with _as_storage_error("copy", source, may_be_absent=True):
            if self._renames:
                self._fs.mv(source, target)
                return
            # Azure may fail a copy after it has emptied the target, so try again.
            for _ in range(_MOST_COPIES):
                self._fs.cp_file(source, target)
                if "abfs" not in self._protocols:
                    return
                copy = _await_azure_copy(*_unwrapped(self._fs, target))
                if copy.status == "success":
                    return
            raise OSError(f"the copy ended as {copy.status}: {copy.status_description}")

    def remove(self, path: str) -> None:
        with _as_storage_error("remove", path), suppress(FileNotFoundError):
            self._fs.rm_file(path)

    def remove_folder(self, folder: str) -> None:
        if self.has_folders and self.names(folder) == [""]:
            with _as_storage_error("remove", folder), suppress(FileNotFoundError):
                self._fs.rmdir(folder)

    def _check_bucket(self, path: str) -> None:
        """Raises if the bucket is missing, which cloud drivers report like a missing key."""
        fs, path = _unwrapped(self._fs, path)
        bucket = fs._strip_protocol(path).lstrip("/").partition("/")[0]
        if bucket in self._buckets or not self._protocols & {"s3", "gs", "abfs"}:
            return
        try:
            fs.info(bucket)
        except FileNotFoundError:
            raise ArgumentError(f"the bucket {bucket!r} does not exist") from None
        except Exception:
            # An access policy may forbid looking at the bucket, and each driver raises its own
            # error for that. Assume that the bucket exists.
            pass
        self._buckets.add(bucket)

    def _making_folders(self, path: str, write: Callable[[], _Result]) -> _Result:
        """Calls `write`. If the parent folder is missing, makes it and calls `write` again."""
        if self.has_folders:
            with suppress(FileNotFoundError):
                return write()
            self._fs.makedirs(self._fs._parent(path), exist_ok=True)
        return write()
