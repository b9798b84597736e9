"""Follows a page of the manual as a reader would: saves its program, and types its commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import BIN, snippets
from ranks import ENVIRONMENT

# The folder that the pages' output shows as the reader's.
READERS_FOLDER = "/home/you"
LOSS = re.compile(r"^step +(\d+): loss (\S+)$", re.M)
# What differs from run to run: a log line's sizes and times, a save's id, a date, a measurement.
VARYING = re.compile(r"(?<='): [\d.]+ \w*B in .*|[0-9a-f]{16}|\d{4}-\d\d-\d\d [\d:]+|\d+\.\d+\b")


def commands_of(page):
    """The commands in a page's `console` blocks, each with the output that is shown under it."""
    session = "".join(snippets(page, "console"))
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.M)


def type_in(folder, command):
    """Runs a shell command on the CPUs and on loopback, and returns all that it printed."""
    settings = {
        "PATH": os.pathsep.join([str(BIN), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "CUDA_VISIBLE_DEVICES": "",
        "PET_LOCAL_ADDR": "127.0.0.1",
    }
    result = subprocess.run(
        ["bash", "-c", command],
        cwd=folder,
        env=os.environ | ENVIRONMENT | settings,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    printed = result.stdout + result.stderr
    assert result.returncode == 0, f"{command}\n{printed}"
    return printed.replace(str(folder), READERS_FOLDER)


def lines_of(output):
    return {" ".join(VARYING.sub("*", line).split()) for line in output.splitlines()}


def losses_in(output):
    return {int(step): float(loss) for step, loss in LOSS.findall(output)}


def follow(page, folder, name):
    """Saves the page's program as `name`, and checks that each command prints what the page shows.

    The order of the lines is not compared, since a background save logs whenever it ends. A line
    `...` stands for lines that the page leaves out.
    """
    (program,) = snippets(page, "python")
    (folder / name).write_text(program)
    commands = commands_of(page)
    assert commands
    for command, shown in commands:
        printed = type_in(folder, command)
        assert lines_of(shown) - {"..."} <= lines_of(printed), f"{command}\n{printed}"
        assert losses_in(printed) == pytest.approx(losses_in(shown), abs=1e-3)
