"""The tests in C++, under AddressSanitizer with UBSan, and under ThreadSanitizer."""

import functools
from pathlib import Path

import pytest
from helpers import run
from sanitized import ASAN_OPTIONS, build

SANITIZERS = {"address": "address,undefined", "thread": "thread"}
PROGRAMS = [f"shardkeep_{name}_tests" for name in ("base", "planner", "storage", "dcp", "crash")]
SUPPRESSIONS = Path(__file__).with_name("thread.supp")


@functools.cache
def built(name):
    return build(name, SANITIZERS[name], *PROGRAMS)


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("name", SANITIZERS)
def test_it_is_clean(name, program, monkeypatch):
    monkeypatch.setenv("ASAN_OPTIONS", ASAN_OPTIONS)
    monkeypatch.setenv("TSAN_OPTIONS", f"halt_on_error=1:suppressions='{SUPPRESSIONS}'")
    # The order that OpenMP puts on LibTorch's threads cannot be seen from outside.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert "All tests passed" in run(built(name) / "bin" / program, timeout=3600).stdout
