"""The public types that name an object store, and the choice of a store for a path.

The extension calls `resolve` for every path that it is given. docs/object-stores.md has the
guarantees of each store.
"""

import os
import re
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from shardkeep._errors import ArgumentError, UnsupportedError
from shardkeep._extension import core
from shardkeep._introspection import is_instance, type_name


@dataclass(frozen=True)
class S3Store:
    """How to reach S3, or a service like it. Use it as `Location("s3://bucket/key", store)`.

    A setting that is None comes from the AWS_* environment variables and the AWS profile. A plain
    "s3://" URL takes all its settings from there, and needs no S3Store.

    Args:
        endpoint (default None): The service's URL, if it is not Amazon's.
        region (default None): The bucket's region.
        profile (default None): The name of a profile in the AWS config files. It wins over the
            environment variables.
        access_key (default None): The ID of an access key.
        secret_key (default None): The secret of that key.
        session_token (default None): The token of temporary keys. It cannot be renewed, so give a
            long job a profile or a role.
        anonymous (default False): Send no credentials, as for a public bucket.
        idle_timeout (default 30): Seconds without a byte, after which a request is made again.
        retry_timeout (default 120): Seconds for which a failing request is tried again.
    """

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
    """A URL in a store of your choice. Any call takes a Location in place of a path.

    `location / "name"` gives a Location below it, in the same store.

    Args:
        url: The URL, such as "s3://bucket/run".
        store: An `S3Store`, or a file system of fsspec.
    """

    url: str
    store: Any = field(repr=False)

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url.removesuffix('/')}/{name}", self.store)

    def __str__(self) -> str:
        return self.url


def _file_system(url: str, scheme: str) -> Any:
    """The fsspec file system for a URL that was given without a store."""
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
    """Splits a path argument into its URL and its store. Called by the extension.

    The store is an S3Store, an FsspecStore, or None where the engine chooses the store by itself:
    for a local path, and for a plain s3:// URL.
    """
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
    # fsspec does not sync local files to disk, so the engine's own store writes them.
    if is_instance(store, "fsspec.implementations.local", "LocalFileSystem"):
        return os.fsencode(store._strip_protocol(os.fsdecode(url))), None
    from shardkeep._fsspec_store import FsspecStore

    return url, FsspecStore(store)
