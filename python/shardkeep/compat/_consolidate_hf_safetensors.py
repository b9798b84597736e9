"""DCP's calls that join the safetensors files of a distributed save into a model's files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import shardkeep as sk
from shardkeep.compat._arguments import rank_in, size_of
from shardkeep.compat._failures import as_dcp_fails, together
from shardkeep.compat._forwarding import forward
from shardkeep.compat._safetensors_folder import draft_of, files_of, publish

__getattr__ = forward(__name__)


def consolidate_safetensors_files(
    input_dir: str, output_dir: str, fqn_to_index_mapping: Mapping[str, int], num_threads: int = 1
) -> None:
    """Does what `consolidate_safetensors_files_on_every_rank` does, in this process alone."""
    consolidate_safetensors_files_on_every_rank(
        input_dir, output_dir, fqn_to_index_mapping, num_threads, sk.ALONE
    )


def consolidate_safetensors_files_on_every_rank(
    input_dir: str,
    output_dir: str,
    fqn_to_index_mapping: Mapping[str, int],
    num_threads: int = 1,
    process_group: Any = None,
) -> None:
    """Writes whole tensors into numbered files, with an index. Every rank must make the call.

    Args:
        input_dir: What a HuggingFaceStorageWriter has written, through DCP or through Shardkeep.
        output_dir: The folder to write into.
        fqn_to_index_mapping: The tensors to write, each with the number of its file.
        num_threads (default 1): Has no effect.
        process_group (default None): The ranks that share the work. None means all ranks.
    """
    with as_dcp_fails():
        files = list(files_of(fqn_to_index_mapping, fqn_to_index_mapping).items())
        rank, size = rank_in(process_group), size_of(process_group)
        draft = draft_of(Path(output_dir))
        # The ranks meet after one file each, so that none waits long enough to time out.
        for first in range(0, len(files), size):
            with together(process_group):
                for name, keys in files[first + rank : first + rank + 1]:
                    sk.convert(input_dir, draft / name, parts=keys, overwrite=True, group=sk.ALONE)
        with together(process_group):
            if rank == 0:
                publish(Path(output_dir), [name for name, _ in files])
