"""Places other than the file system. docs/object-stores.md has their guarantees."""

import os
import re
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from shardkeep._errors import ArgumentError, UnsupportedError
from shardkeep._extension import core
from shardkeep._introspection import is_instance, type_name


@dataclass(frozen=True)
class S3Store:
    """An account on S3. What is None comes from the AWS_* variables and the profile."""

    _: KW_ONLY
    endpoint: str | None = None
    region: str | None = None
    profile: str | None = None
    access_key: str | None = field(default=None, repr=False)
    secret_key: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)
    anonymous: bool = False
    idle_timeout: float = 30
    retry_timeout: float = 120


@dataclass(frozen=True)
class Location:
    """A URL in a store of your choice: an `S3Store`, or a file system of fsspec."""

    url: str
    store: Any = field(repr=False)

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url.removesuffix('/')}/{name}", self.store)

    def __str__(self) -> str:
        return self.url


def _file_system(url: str, scheme: str) -> Any:
    if "::" in scheme:
        raise UnsupportedError("a chained URL is not supported: a cache hides other ranks' files")
    if re.match(r"[^:]*://[^/]*:[^/]*@|https?://.*\?", url, re.S):
        raise ArgumentError(
            "a URL with a password or a query would show it in logs. Give the secret to a file "
            "system of fsspec, and that to shardkeep.Location"
        )
    try:
        import fsspec

        return fsspec.url_to_fs(url)[0]
    except (ImportError, ValueError) as error:
        raise UnsupportedError(f"{scheme}:// needs fsspec and its driver: {error}") from error


def resolve(path: Any) -> tuple[bytes, Any]:
    """For the extension: a path, and an S3Store, a Files, or None if the engine knows the store."""
    if isinstance(path, Location):
        url, store = os.fsencode(path.url), path.store
    else:
        url = os.fsencode(path)
        scheme = core.scheme_of(url)
        if scheme in ("", "file") or (scheme == "s3" and core.HAS_S3):
            return url, None
        store = _file_system(os.fsdecode(url), scheme)
    if isinstance(store, S3Store):
        return url, store
    if not is_instance(store, "fsspec.spec", "AbstractFileSystem"):
        raise ArgumentError(f"a store is an S3Store or of fsspec, not {type_name(store)}")
    # Only the engine syncs local files.
    if is_instance(store, "fsspec.implementations.local", "LocalFileSystem"):
        return os.fsencode(store._strip_protocol(os.fsdecode(url))), None
    from shardkeep._fsspec_store import FsspecStore

    return url, FsspecStore(store)
