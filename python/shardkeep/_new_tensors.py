"""Makes the tensors that a load has no place for, and does the casts that the engine cannot.

The extension calls these functions (python/binding/backend.cc), on the engine's own threads.
Without torch, `allocate` makes NumPy arrays, and nothing calls `cast`.
"""

import re
from importlib import import_module
from typing import Any

from shardkeep._errors import UnsupportedError
from shardkeep._extension import HAS_TORCH

if HAS_TORCH:
    import torch

_WIDE_RANGE = ("torch.bfloat16", "torch.float32", "torch.float64")
# The package that has each dtype for NumPy's arrays, under torch's name and with torch's bits.
_PACKAGES = {
    "numpy": re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)"),
    "ml_dtypes": re.compile(r"bfloat16|float8_.*"),
}


def _dtype_named(name: str) -> Any:
    if not hasattr(torch, name):
        raise UnsupportedError(f"torch {torch.__version__} has no dtype {name}")
    return getattr(torch, name)


def _numpy_dtype_named(name: str) -> Any:
    package = next((package for package, has in _PACKAGES.items() if has.fullmatch(name)), None)
    if package is None:
        raise UnsupportedError(f"NumPy cannot hold a tensor of dtype {name}. Install torch")
    try:
        return getattr(import_module(package), "bool_" if name == "bool" else name)
    except (ModuleNotFoundError, AttributeError):
        raise UnsupportedError(
            f"a tensor of dtype {name} needs torch or a recent {package}. Install one of them"
        ) from None


def allocate(dtype: str, shape: list[int]) -> tuple[Any, int]:
    """Returns a new contiguous tensor in host memory, and its address."""
    if not HAS_TORCH:
        kind = _numpy_dtype_named(dtype)
        array = import_module("numpy").empty(shape, kind)
        return array, array.ctypes.data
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
    largest = torch.finfo(reals.dtype if str(reals.dtype) in _WIDE_RANGE else torch.float32).max
    sizes = reals.double().abs()
    return not ((sizes >= limit) & (sizes < largest)).any()
