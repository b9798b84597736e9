"""The snippets in the docs run, their links lead somewhere, and the reference is complete."""

import os
import re
import signal
import socket
import subprocess

import pytest
import torch
from helpers import REPOSITORY, children_of, run, snippets
from ranks import ENVIRONMENT

import shardkeep as sk

PAGES = ["README.md", *(f"docs/{page.name}" for page in REPOSITORY.glob("docs/*.md"))]
PLAIN_PYTHON = ["README.md", "docs/python.md", "docs/from-dcp.md", "docs/exports.md"]
# By page and language, the tests that run the others or, for installing, their equivalents.
RUN_BY = {
    "README.md cpp": "programs/test_install.py",
    "README.md sh": "programs/test_trainer.py, package",
    "docs/between-ranks.md cpp": "programs/test_install.py",
    "docs/command-line.md sh": "this file",
    "docs/data-loaders.md python": "test_loaders.py",
    "docs/gpus.md cpp": "programs/test_install.py",
    "docs/gpus.md sh": "programs/test_gpu.py",
    "docs/library.md cmake": "programs/test_install.py",
    "docs/library.md sh": "programs/test_install.py",
    "docs/object-stores.md python": "s3/test_settings.py",
    "docs/python.md sh": "package",
    "docs/slurm.md python": "this file",
    "docs/slurm.md sh": "this file",
}

SRUN = """#!/bin/bash
shift
for rank in $(seq 0 $((SLURM_NTASKS - 1))); do SLURM_PROCID=$rank "$@" & done
wait
"""
SCONTROL = """#!/bin/bash
if [[ $1 == show ]]; then echo 127.0.0.1; else echo "scontrol $*"; fi
"""


def text_of(page):
    return (REPOSITORY / page).read_text()


def test_no_snippet_is_left_out():
    found = {f"{p} {kind}" for p in PAGES for kind in re.findall(r"^```(\w+)", text_of(p), re.M)}
    assert found == {*RUN_BY, *(f"{page} python" for page in PLAIN_PYTHON)}


@pytest.mark.parametrize("page", PLAIN_PYTHON)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(snippets(page, "python")), {})
    assert sk.read("checkpoint")


def test_the_conversion_on_the_command_line(tmp_path):
    with sk.Checkpointer(tmp_path / "runs/first", quiet=True) as checkpointer:
        checkpointer.save({"model": torch.nn.Linear(2, 2)}, 1)
    (tmp_path / "base-model").mkdir()
    (tmp_path / "base-model/config.json").write_text("{}")
    run("bash", "-ec", *snippets("docs/command-line.md", "sh"), cwd=tmp_path)
    assert sk.read(tmp_path / "published")["weight"].dtype == torch.bfloat16


def test_the_slurm_job_saves_on_its_signal_and_resumes(tmp_path):
    (script,), (program,) = (snippets("docs/slurm.md", kind) for kind in ("sh", "python"))
    for name, text in {
        "srun": SRUN,
        "scontrol": SCONTROL,
        "job": script,
        "train.py": program,
    }.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    saved = 0
    for tasks in 2, 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            slurm = {
                "MASTER_PORT": probe.getsockname()[1],
                "SLURM_NTASKS": tasks,
                "SLURM_JOB_ID": 7,
            }
        slurm["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        env = os.environ | ENVIRONMENT | {name: str(value) for name, value in slurm.items()}
        with subprocess.Popen(
            "job", cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True
        ) as job:
            first = job.stdout.readline()
            for task in children_of(*children_of(job.pid)):
                os.kill(task, signal.SIGUSR1)
            assert job.stdout.readlines()[-1] == "scontrol requeue 7\n"
        assert first == f"step {saved + 1}\n"
        saved = sk.list_checkpoints(tmp_path / "run")[-1].step


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        file = (REPOSITORY / page).parent / target if target else REPOSITORY / page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings}


def test_the_reference_has_every_name():
    reference = text_of("docs/python-api.md") + text_of("docs/errors.md")
    options = (
        sk._options.LoadOptions.__annotations__ | sk._options.BackgroundOptions.__annotations__
    )
    names = {*sk.__all__, *options}
    assert {name for name in names if not re.search(rf"[`.]{name}\b", reference)} == set()
