"""A file system of fsspec, in the terms of the extension's object store."""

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

# What the drivers call something that changes when a file is replaced, the best first.
_VERSION_FIELDS = ("generation", "ETag", "etag", "mtime", "created")
_MOST_COPIES = 3
_COPY_PAUSE_S = 0.2


def _unwrapped(fs: Any, path: str = "") -> tuple[Any, str]:
    """The driver behind any DirFileSystem, and its name for the path."""
    while isinstance(fs, DirFileSystem):
        fs, path = fs.fs, fs._join(path)
    return fs, path


def _await_azure_copy(fs: Any, target: str) -> Any:
    """adlfs only starts a copy, whose target is empty until it ends, and tells nothing of it."""
    container, name, _ = fs.split_path(target)
    blob = fs.service_client.get_blob_client(container, name)
    while (copy := sync(fs.loop, blob.get_blob_properties).copy).status == "pending":
        time.sleep(_COPY_PAUSE_S)
    return copy


def _means_absent(error: BaseException) -> bool:
    """fsspec's HTTP driver raises FileNotFoundError from any failure."""
    cause = error.__cause__
    failed = isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)
    failed |= getattr(cause, "status", 404) != 404
    return isinstance(error, FileNotFoundError | NotADirectoryError) and not failed


@contextmanager
def _as_storage_error(action: str, path: str, *, may_be_absent: bool = False) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if may_be_absent and _means_absent(error):
            raise NotFoundError(f"{path!r} does not exist") from error
        raise StorageError(f"cannot {action} {path!r}: {type(error).__name__}: {error}") from error


class FsspecUpload:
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
        """Closing a buffered file would complete its upload."""
        if isinstance(self._file, AbstractBufferedFile):
            self._file.closed = True
            self._file.discard()
        else:
            self._file.close()
            self._files.remove(self._path)


class FsspecStore:
    """Called from many threads. Nothing is taken from a cache, since other ranks write too."""

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        inner, _ = _unwrapped(fs)
        self._protocols = {inner.protocol} if isinstance(inner.protocol, str) else {*inner.protocol}
        # The drivers of object stores are the asynchronous ones. Their folders would be buckets.
        self.has_folders = not inner.async_impl
        # These write a file in place, and rename one in a single step.
        self._renames = bool(self._protocols & {"file", "sftp"})
        # Another thread's listing may enter the cache right after it has been emptied.
        keywords = inspect.signature(getattr(inner, "_info", inner.info)).parameters
        self._afresh = {"refresh": True} if "refresh" in keywords else {}
        # Those that have been looked for.
        self._buckets: set[str] = set()

    def peek(self, path: str) -> tuple[int, str]:
        """The size of a file, and its version if that is known and needed."""
        with _as_storage_error("look up", path, may_be_absent=True):
            self._fs.invalidate_cache()
            info = self._fs.info(path, **self._afresh)
            if info["type"] == "directory":
                raise FileNotFoundError
            # Checksums guard these, so their reads need no second request.
            names = () if path.endswith((".shard", "/index.pb")) else _VERSION_FIELDS
            return int(info["size"]), next((str(info[name]) for name in names if name in info), "")

    def read(self, path: str, version: str, start: int, stop: int) -> bytes:
        with _as_storage_error("read", path, may_be_absent=True):
            data = bytes(self._fs.cat_file(path, start=start, end=stop))
            # The drivers have no conditional read in common.
            if version and self.peek(path)[1] != version:
                raise FileNotFoundError
            if len(data) != stop - start:
                raise OSError(f"{len(data)} bytes came in place of {stop - start}")
            return data

    def names(self, folder: str) -> list[str]:
        """An empty folder has the one name ""."""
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
            # In an object store, an empty object may mark a folder.
            if is_file and (self.has_folders or entries[0]["size"]):
                return []
            return ["", *(path.rpartition("/")[2] for path in paths if path != own)]

    def put(self, path: str, data: bytes, replace: bool) -> None:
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
                # A repeated request may have met its own write.
                if self._fs.cat_file(path) != data:
                    raise ExistsError(f"{path!r} already exists") from None
            except (TypeError, NotImplementedError):
                self._fs.pipe_file(path, data)

    def create(self, path: str) -> FsspecUpload:
        with _as_storage_error("create", path):
            file = self._making_folders(path, lambda: self._fs.open(path, "wb"))
            return FsspecUpload(self, path, file)

    def copy(self, source: str, target: str) -> None:
        """The source may be gone afterwards."""
        with _as_storage_error("copy", source, may_be_absent=True):
            if self._renames:
                self._fs.mv(source, target)
                return
            # Azure's copies are best effort, and one that fails has emptied the target already.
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
        """These drivers report a missing bucket as they do a missing key."""
        fs, path = _unwrapped(self._fs, path)
        bucket = fs._strip_protocol(path).lstrip("/").partition("/")[0]
        if bucket in self._buckets or not self._protocols & {"s3", "gs", "abfs"}:
            return
        try:
            fs.info(bucket)
        except FileNotFoundError:
            raise ArgumentError(f"the bucket {bucket!r} does not exist") from None
        except Exception:
            # A policy may forbid the question, and each driver has its own error for that.
            pass
        self._buckets.add(bucket)

    def _making_folders(self, path: str, write: Callable[[], _Result]) -> _Result:
        if self.has_folders:
            with suppress(FileNotFoundError):
                return write()
            self._fs.makedirs(self._fs._parent(path), exist_ok=True)
        return write()
