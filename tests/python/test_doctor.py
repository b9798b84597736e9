"""`shardkeep doctor` passes where all is well, finds what is not, and leaves nothing behind."""

import json
import os
import re
import signal
import subprocess
import textwrap
import time

import pytest
from helpers import MPIRUN, SHARDKEEP
from manual import commands_of
from ranks import ENVIRONMENT, launcher

CALLS = ["save", "background save", "load by columns", "reshard", "gather", "scatter"]
# Runs a test's patch in each of the doctor's processes, before the doctor, but not in a launcher.
SITECUSTOMIZE = """
import os, sys
if "shardkeep._doctor" in "".join(sys.orig_argv[2:3]):
    import shardkeep as sk
    rank = int(os.environ.get("RANK", 0))
{}
"""


def doctor_command(*arguments):
    return [str(SHARDKEEP), "doctor", *map(str, arguments)]


@pytest.fixture
def work(tmp_path):
    """The doctor's working folder, which is empty."""
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def start(tmp_path, work):
    started = []

    def start(*arguments, under=(), patch=""):
        env = os.environ | ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
        if patch:
            patch = textwrap.indent(textwrap.dedent(patch), "    ")
            (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE.format(patch))
            env["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*under, *doctor_command(*arguments)]
        started.append(subprocess.Popen(command, cwd=work, env=env, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.terminate()


def torchrun(ranks):
    return [*launcher("torchrun", ranks), "--no-python"]


def mpirun(ranks):
    return [*MPIRUN, "-n", str(ranks)]


def finish(process, status):
    out, err = process.communicate(timeout=240)
    assert process.returncode == status, out + err
    return out, err


def report_of(process, status):
    report = json.loads(finish(process, status)[0])
    assert report["ok"] == (status == 0)
    return report


def having(status, report):
    checks = [check for check in report["checks"] if check["status"] == status]
    assert all(check["advice"] for check in checks if status in ("failed", "advice"))
    return {check["name"]: check["detail"] for check in checks}


def await_progress(process, text):
    assert any(text in line for line in process.stderr)


def test_the_page_of_the_manual_under_torchrun(start, work):
    ((command, shown),) = commands_of("docs/doctor.md")
    ranks, path = re.fullmatch(r"torchrun .*-node=(\d) .* shardkeep doctor (\S+)", command).groups()
    out, err = finish(start(path, "--size", "1M", under=torchrun(int(ranks))), 0)

    def rows(text):
        checks = re.findall(r"^(?:ok|skipped|advice) +(?!speed of|GPU checks)(.+?)  ", text, re.M)
        return checks, re.findall(r"^(save|cold load|stall) +(\D+?) +\d", text, re.M)

    assert ranks == "3"
    assert rows(out) == rows(shown)
    assert "Verdict: Shardkeep is right here" in out
    assert err.count("checking every bit: cpu") == 1
    assert not list(work.iterdir())


def test_one_rank_with_slow_saves_on_a_small_and_poor_file_system(start, work):
    patch = """
        import errno, shutil, time
        from shardkeep._doctor import bare_disk

        def refuse(*arguments):
            raise OSError(errno.EPERM, "refused")

        os.link = bare_disk.rename = refuse
        usage, save = shutil.disk_usage, sk.save
        shutil.disk_usage = lambda path: usage(path)._replace(free=8 << 20)

        def slow_save(state, path, **options):
            time.sleep(1 if "speed" in path else 0)
            return save(state, path, **options)

        sk.save = slow_save
    """
    (work / "mine").write_text("stays")
    report = report_of(start(".", "--json", patch=patch), 0)
    assert {f"{call}, cpu" for call in CALLS} | {"symbolic links"} <= set(having("ok", report))
    advised = {"hard links", "rename without replacing", "free space", "speed of a save"}
    assert advised <= set(having("advice", report))
    saves = {row["by"]: row for row in report["speeds"] if row["case"] == "save"}
    assert set(saves) == {"Shardkeep", "bare disk", "DCP"}
    assert saves["Shardkeep"]["bytes"] == 2 << 20
    assert saves["DCP"]["ratio"] == saves["DCP"]["seconds"] / saves["Shardkeep"]["seconds"]
    assert [path.name for path in work.iterdir()] == ["mine"]


def test_the_checks_of_a_gpus_speed_run_on_cpu_tensors_too(start, work):
    patch = """
        from shardkeep._doctor import examination, gpu_speed

        examination.check_speeds = gpu_speed.check_gpu_speeds
    """
    report = report_of(start(".", "--json", "--size", "1M", patch=patch), 0)
    judged = having("ok", report) | having("advice", report)
    for name in "staging, small tensors", "staging, large tensors", "snapshot on the GPU":
        assert re.match(r"[\d.]+%? .*the target is", judged[name])
    assert {"stall beside DCP", "training during a save"} <= set(judged)
    assert not list(work.iterdir())


def test_each_check_finds_its_own_fault(start, work):
    """Rank 1 has one fault for each check, and rank 0 has to hear of them all."""
    patch = """
        import pathlib, types, torch
        real = types.SimpleNamespace(**vars(sk))

        def flip(tensor):
            tensor = tensor.local if isinstance(tensor, sk.Sharded) else tensor.to_local()
            if rank == 1:
                tensor.view(torch.int16)[-1, -1] ^= 1

        def save(state, path, **options):
            real.save(state, path, **options)
            if "float32" in state:
                sk.save = real.save
                for file in pathlib.Path(path).glob("*.shard") if rank == 1 else ():
                    with file.open("r+b") as opened:
                        opened.seek(1 << 20)
                        opened.write(b"garbled")

        def load(state, path, **options):
            real.load(state, path, **options)
            if options["mode"] == "exchange":
                flip(state["bfloat16"])

        def gather(state, **options):
            flip(state["float16"])
            return real.gather(state, **options)

        def scatter(state, full, **options):
            real.scatter(state, full, **options)
            if rank == 1:
                raise MemoryError("on one rank")

        sk.save, sk.load, sk.gather, sk.scatter = save, load, gather, scatter
        sk.reshard = lambda *arguments, **options: None
        sk.async_save = lambda *arguments, **options: types.SimpleNamespace(
            result=lambda: real.save(*arguments, **options)
        )
    """
    failed = having("failed", report_of(start("a/b", "--json", under=torchrun(2), patch=patch), 1))
    assert list(failed) == [f"{call}, cpu" for call in CALLS]
    assert "CorruptError" in failed["save, cpu"]
    assert "'float32' differs" in failed["background save, cpu"]
    assert failed["load by columns, cpu"].startswith("rank 1: 'bfloat16' differs in 1 of")
    assert "'float32' differs" in failed["reshard, cpu"]
    assert failed["gather, cpu"].startswith("rank 0: 'float16' differs in 1 of")
    assert failed["scatter, cpu"] == "rank 1: MemoryError: on one rank"
    assert not list(work.iterdir())


def test_ranks_that_differ_in_their_folder_and_python(start, work):
    patch = """
        import platform
        os.chdir(str(rank))
        platform.python_version = lambda: f"3.{rank}"
    """
    for rank in "01":
        (work / rank).mkdir()
    out, err = finish(start("relative", "--json", under=torchrun(2), patch=patch), 1)
    report = json.loads(out)
    assert list(having("failed", report)) == ["shared"]
    assert having("advice", report)["Python"] == "rank 0: 3.0; rank 1: 3.1"
    assert "shardkeep doctor, rank 1: shared: " in err
    assert sorted(path.name for path in work.rglob("*")) == ["0", "1"]


@pytest.mark.mpi
def test_under_mpirun(start, work):
    report = report_of(start("new", "--json", "--size", "0", under=mpirun(2)), 0)
    assert (report["launcher"], report["ranks"], report["speeds"]) == ("mpirun", 2, [])
    wanted = {f"{call}, cpu{way}" for call in CALLS for way in ("", ", MPI")}
    assert wanted <= set(having("ok", report))
    assert not list(work.iterdir())


def test_a_url(start):
    patch = """
        import atexit, fsspec
        store = fsspec.filesystem("memory")
        atexit.register(lambda: print("left:", store.find("/", withdirs=True)))
    """
    out, err = finish(start("memory://bucket", "--json", "--size", "64K", patch=patch), 0)
    report = json.loads(out)
    assert {"file system", "speed of bare disk"} <= set(having("skipped", report))
    assert {row["by"] for row in report["speeds"]} == {"Shardkeep", "DCP", "bare copy"}
    assert "bucket" not in re.search("left: .*", err)[0]


def test_a_path_that_is_a_file(start, work):
    (work / "file").write_text("stays")
    out, _ = finish(start("file"), 1)
    assert re.search(r"^failed +writable +NotADirectoryError", out, re.M)
    assert "Verdict: 1 check failed.\n- writable: Give a folder" in out
    assert (work / "file").read_text() == "stays"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal(start, work, number):
    process = start("new", "--json")
    await_progress(process, "checking every bit")
    assert list(work.glob("new/shardkeep-doctor-*"))
    process.send_signal(number)
    assert having("failed", report_of(process, 1)) == {"stopped": f"interrupted by {number.name}"}
    assert not list(work.iterdir())


def test_a_kill_as_by_mpirun_after_ctrl_c(start, work):
    process = start("new")
    await_progress(process, "checking every bit")
    process.kill()
    deadline = time.monotonic() + 30
    while list(work.iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_without_torch(start, work):
    report = report_of(start("new", "--json", patch="sys.modules['torch'] = None"), 1)
    assert "torch cannot be imported" in having("failed", report)["torch"]
    assert not list(work.iterdir())


def test_bad_usage(start):
    _, err = finish(start("new", "--size", "much"), 2)
    assert "shardkeep doctor: error: argument --size" in err


def test_no_module_comes_from_the_current_folder(start, work):
    for name in "shardkeep", "torch":
        (work / f"{name}.py").write_text("raise SystemExit(77)")
    assert "--size" in finish(start("--help"), 0)[0]
