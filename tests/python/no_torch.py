"""Runs Python in a process that cannot import torch, for the tests of what works there."""

import os
import pickle
import subprocess
import sys
import textwrap

from helpers import REPOSITORY
from ranks import ENVIRONMENT

FROZEN = REPOSITORY / "tests/frozen/format-1"
ML_DTYPES = "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"


def run_without_torch(tmp_path, source, absent=("torch",), start=(sys.executable,)):
    """Runs source in which `sk`, `pytest` and FROZEN are known. Returns its variable `result`."""
    (tmp_path / "program.py").write_text(
        "import os, pathlib, pickle, sys\n"
        f"sys.modules.update(dict.fromkeys({absent!r}))\n"
        "import pytest\n"
        "import shardkeep as sk\n"
        f"FROZEN, result = {str(FROZEN)!r}, None\n"
        f"{textwrap.dedent(source)}\n"
        "pathlib.Path('result').write_bytes(pickle.dumps(result))\n"
    )
    done = subprocess.run(
        [*start, "program.py"],
        cwd=tmp_path,
        env=os.environ | ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return pickle.loads((tmp_path / "result").read_bytes())
