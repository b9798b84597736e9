"""The snippets in the docs run, their links lead somewhere, and the reference is complete."""

import dataclasses
import doctest
import inspect
import os
import re
import signal
import socket
import subprocess
import typing
import warnings

import pytest
import torch
from checks import assert_same
from helpers import REPOSITORY, children_of, run, snippets
from manual import commands_of, follow, losses_in, type_in
from ranks import ENVIRONMENT

import shardkeep as sk

PAGES = ["README.md", *(f"docs/{page.name}" for page in REPOSITORY.glob("docs/*.md"))]
# The Python snippets of each of these pages are one program, for one process or for two ranks.
FOR_ONE_PROCESS = [
    "README.md",
    "docs/background-saves.md",
    "docs/checkpointer.md",
    "docs/errors.md",
    "docs/exports.md",
    "docs/from-dcp.md",
    "docs/incremental-saves.md",
    "docs/python.md",
]
FOR_TWO_RANKS = ["docs/between-ranks.md", "docs/shards-and-replicas.md"]
# By page and language, the tests that run the others or, for installing, their equivalents.
RUN_BY = {
    "README.md sh": "programs/test_trainer.py, package",
    "docs/command-line.md sh": "this file",
    "docs/cpp-tutorial.md cmake": "programs/test_install.py",
    "docs/cpp-tutorial.md cpp": "programs/test_install.py",
    "docs/cpp-tutorial.md sh": "programs/test_install.py",
    "docs/data-loaders.md python": "test_loaders.py",
    "docs/doctor.md console": "test_doctor.py",
    "docs/export-a-model.md console": "this file",
    "docs/export-a-model.md python": "this file",
    "docs/fine-tuning.md console": "this file",
    "docs/fine-tuning.md python": "this file",
    "docs/gpus.md cpp": "programs/test_install.py",
    "docs/gpus.md sh": "programs/test_gpu.py",
    "docs/load-rules.md pycon": "this file",
    "docs/local-tier.md python": "this file",
    "docs/local-tier.md sh": "this file",
    "docs/object-stores.md python": "s3/test_settings.py",
    "docs/python-api.md pyi": "this file",
    "docs/python.md sh": "package",
    "docs/resume-on-other-gpus.md console": "this file",
    "docs/resume-on-other-gpus.md python": "this file",
    "docs/save-to-s3.md console": "s3/test_task_page.py",
    "docs/save-to-s3.md python": "s3/test_task_page.py",
    "docs/slurm.md python": "this file",
    "docs/slurm.md sh": "this file",
    "docs/tutorial.md console": "this file",
    "docs/tutorial.md python": "this file",
    "docs/tutorial.md sh": "package",
} | {
    f"docs/{framework}.md {kind}": "frameworks/test_examples.py"
    for framework in ("accelerate", "fabric", "lightning", "megatron", "torchtitan", "transformers")
    for kind in ("diff", "sh")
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
    assert found == {*RUN_BY, *(f"{page} python" for page in FOR_ONE_PROCESS + FOR_TWO_RANKS)}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("page", FOR_ONE_PROCESS)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(snippets(page, "python")), {})


def run_on_this_rank(page, folder):
    """Each line that is marked `# Warns.` may warn, and no other."""
    source, before = "".join(snippets(page, "python")), os.getcwd()
    os.chdir(folder)
    try:
        with warnings.catch_warnings(record=True) as caught:
            exec(compile(source, page, "exec"), {})
    finally:
        os.chdir(before)
    return {source.splitlines()[one.lineno - 1] for one in caught if one.filename == page}


@pytest.mark.parametrize("page", FOR_TWO_RANKS)
def test_snippets_on_two_ranks(page, jobs, tmp_path):
    warned = set().union(*jobs(2).run(run_on_this_rank, page, tmp_path))
    assert warned == set(re.findall(r"^.*# Warns\.$", text_of(page), re.M))


def test_the_load_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = "docs/load-rules.md"
    session = doctest.DocTestParser().get_doctest(
        "".join(snippets(page, "pycon")), {}, page, page, 0
    )
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(session)
    assert attempted > 0
    assert failed == 0


def losses_of_each_job(page):
    return [losses_in(shown) for command, shown in commands_of(page) if "torchrun" in command]


def test_the_tutorial(tmp_path):
    page = "docs/tutorial.md"
    assert snippets(page, "sh") == snippets("docs/python.md", "sh")
    follow(page, tmp_path, "train.py")
    first, second = losses_of_each_job(page)
    assert first[25] == second[25]


def test_resuming_in_another_layout(tmp_path):
    page = "docs/resume-on-other-gpus.md"
    follow(page, tmp_path, "train.py")
    first, second = losses_of_each_job(page)
    assert all(first[step] == second[step] for step in (5, 6, 7))


def test_exporting_a_model(tmp_path):
    from transformers import AutoModelForCausalLM

    follow("docs/export-a-model.md", tmp_path, "publish.py")
    published = AutoModelForCausalLM.from_pretrained(tmp_path / "published").state_dict()
    saved = torch.load(tmp_path / "everything.pt", weights_only=True)
    assert saved["optim"]["state"]
    assert_same(published, {name: tensor.bfloat16() for name, tensor in saved["model"].items()})


def test_fine_tuning_a_published_model(tmp_path):
    """A tiny model in a folder stands in for the hub's, so the page's output is not compared."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, TokenizersBackend

    page = "docs/fine-tuning.md"
    (program,) = snippets(page, "python")
    assert program == text_of("examples/fine_tune.py")
    (tmp_path / "fine_tune.py").write_text(program)
    (tmp_path / "corpus.txt").write_text("one two three " * 40)
    words = Tokenizer(models.WordLevel({"one": 0, "two": 1, "three": 2}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    TokenizersBackend(tokenizer_object=words).save_pretrained(tmp_path / "tiny")
    config = LlamaConfig(vocab_size=3, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
    base = AutoModelForCausalLM.from_config(config)
    base.save_pretrained(tmp_path / "tiny")

    (train, _), (convert, _) = commands_of(page)
    printed = type_in(tmp_path, f"{train} --model tiny")
    type_in(tmp_path, convert)

    # The first loss is the published model's, on the text from any one of its three words.
    first = float(re.search(r"step +1  loss (\S+)", printed)[1])
    samples = (torch.arange(3)[:, None] + torch.arange(32)) % 3
    losses = [base(sample[None], labels=sample[None]).loss.item() for sample in samples]
    assert min(losses) - 1e-3 < first < max(losses) + 1e-3
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert not torch.equal(tuned.lm_head.weight, base.lm_head.weight)
    torch.testing.assert_close(tuned.state_dict(), base.state_dict(), atol=2e-3, rtol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "tuned")("three one").input_ids == [2, 0]


def test_the_conversion_on_the_command_line(tmp_path):
    with sk.Checkpointer(tmp_path / "runs/first", quiet=True) as checkpointer:
        checkpointer.save({"model": torch.nn.Linear(2, 2)}, 1)
    (tmp_path / "base-model").mkdir()
    (tmp_path / "base-model/config.json").write_text("{}")
    run("bash", "-ec", *snippets("docs/command-line.md", "sh"), cwd=tmp_path)
    assert sk.read(tmp_path / "published")["weight"].dtype == torch.bfloat16


def write_slurm_job(folder, files):
    for name, text in ({"srun": SRUN, "scontrol": SCONTROL} | files).items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)


def slurm_environment(folder, port_variable, **variables):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        variables[port_variable] = probe.getsockname()[1]
    variables |= {"SLURM_JOB_ID": 7, "CUDA_VISIBLE_DEVICES": ""}
    variables["PATH"] = f"{folder}:{os.environ['PATH']}"
    return os.environ | ENVIRONMENT | {name: str(value) for name, value in variables.items()}


def test_the_elastic_job_goes_on_from_the_local_tier(tmp_path):
    page = "docs/local-tier.md"
    (elastic, script), (program,) = (snippets(page, kind) for kind in ("sh", "python"))
    save = "        run.save(state, step)\n"
    die_once = """\
        if step == 137 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            run.wait()
            dist.barrier()
            os.kill(os.getpid(), 9)
"""
    program = "import os\n" + program.replace(save, save + die_once)
    write_slurm_job(tmp_path, {"job": script, "elastic.sh": elastic, "train.py": program})
    env = slurm_environment(
        tmp_path, "PORT", SLURM_NTASKS=1, NODES=1, PER_NODE=2, PET_LOCAL_ADDR="127.0.0.1"
    )
    printed = subprocess.check_output(["timeout", "90", "job"], cwd=tmp_path, env=env, text=True)
    assert printed.splitlines() == [
        "at step 0, from the local tier: False",
        "at step 137, from the local tier: True",
    ]
    assert [one.step for one in sk.list_checkpoints(tmp_path / "run")][-2:] == [200, 250]


def test_the_slurm_job_saves_on_its_signal_and_resumes(tmp_path):
    (script,), (program,) = (snippets("docs/slurm.md", kind) for kind in ("sh", "python"))
    write_slurm_job(tmp_path, {"job": script, "train.py": program})
    saved = 0
    for tasks in 2, 1:
        env = slurm_environment(tmp_path, "MASTER_PORT", SLURM_NTASKS=tasks)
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
    names = set(sk.__all__)
    for name in sk.__all__:
        public = getattr(sk, name)
        if dataclasses.is_dataclass(public):
            names.update(field.name for field in dataclasses.fields(public))
        elif inspect.isfunction(public) and "options" in public.__annotations__:
            (options,) = typing.get_args(typing.get_type_hints(public)["options"])
            names.update(options.__annotations__)
    assert {name for name in names if not re.search(rf"[`. ]{name}[`(=]", reference)} == set()


def parameters_of(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def test_the_reference_has_the_real_signatures():
    shown = set()
    for stubs in snippets("docs/python-api.md", "pyi"):
        exec(f"from __future__ import annotations\n{stubs}", {}, defined := {})
        del defined["annotations"]
        for name, stub in defined.items():
            pairs = {name: (stub, getattr(sk, name))}
            if inspect.isclass(stub):
                methods = [key for key in vars(stub) if inspect.isroutine(getattr(stub, key))]
                real = getattr(sk, name)
                pairs = {f"{name}.{m}": (getattr(stub, m), getattr(real, m)) for m in methods}
            for title, (documented, real) in pairs.items():
                assert parameters_of(documented) == parameters_of(real), title
            shown.update(pairs)
    wanted = {name for name in sk.__all__ if inspect.isfunction(getattr(sk, name))}
    for kind in sk.Callbacks, sk.Checkpointer, sk.SaveHandle, sk.Sharded:
        wanted.update(f"{kind.__name__}.{name}" for name in vars(kind) if not name.startswith("_"))
    assert wanted <= shown
