"""DCP's FsspecReader, with Shardkeep behind the two methods that open a checkpoint."""

from shardkeep.compat._forwarding import FSSPEC, stock
from shardkeep.compat.filesystem import FileSystemReader


class FsspecReader(FileSystemReader, stock(FSSPEC, "FsspecReader")):  # type: ignore[misc]
    """A `shardkeep.compat.FileSystemReader` for a URL. Keywords go to fsspec's file system."""
