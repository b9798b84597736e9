"""Makes the tensors that a load has no place for, and does the casts that the engine cannot.

The extension calls these functions (python/binding/backend.cc), on the engine's own threads.
"""

from typing import Any

import torch

from shardkeep._errors import UnsupportedError

_WIDE_RANGE = (torch.bfloat16, torch.float32, torch.float64)


def _dtype_named(name: str) -> Any:
    if not hasattr(torch, name):
        raise UnsupportedError(f"torch {torch.__version__} has no dtype {name}")
    return getattr(torch, name)


def allocate(dtype: str, shape: list[int]) -> tuple[Any, int]:
    """Returns a new contiguous tensor in host memory, and its address."""
    if dtype.endswith("complex32"):
        # torch.empty warns that these dtypes are experimental, and a filter may make that an error.
        tensor = torch.empty(shape, dtype=torch.int32, device="cpu").view(_dtype_named(dtype))
    else:
        tensor = torch.empty(shape, dtype=_dtype_named(dtype), device="cpu")
    return tensor, tensor.data_ptr()


def cast(
    source: memoryview,
    source_dtype: str,
    target: memoryview,
    target_dtype: str,
    limit: float | None,
) -> bool:
    """Converts the elements of `source` into `target`. Returns whether all of them fit.

    A number does not fit if its size is `limit` or more. Infinity fits, and so does the largest
    finite number, which masks use in its place.
    """
    numbers = torch.frombuffer(source, dtype=_dtype_named(source_dtype))
    torch.frombuffer(target, dtype=_dtype_named(target_dtype)).copy_(numbers)
    if limit is None:
        return True
    reals = torch.view_as_real(numbers) if numbers.is_complex() else numbers
    largest = torch.finfo(reals.dtype if reals.dtype in _WIDE_RANGE else torch.float32).max
    sizes = reals.double().abs()
    return not ((sizes >= limit) & (sizes < largest)).any()
