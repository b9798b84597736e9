"""A signal to a rank's process group reaches its data loaders' workers too."""

import multiprocessing
import os
import signal
import subprocess
import time

import pytest
import torch
from checks import run_program
from preemption import EPOCH, Training, await_end

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*multi-threaded, use of fork:DeprecationWarning",
    "ignore:This DataLoader will create:UserWarning",
)

FORKED = ["fork-before-persistent", "fork-after-epoch"]


@pytest.mark.parametrize("kind", ["torchrun", pytest.param("mpirun", marks=pytest.mark.mpi)])
def test_the_last_save_is_there_under_a_launcher(path, kind):
    with Training(kind, 2, path, FORKED) as job:
        while job.await_line("step") < EPOCH + 4:
            pass
        job.preempt()


def test_the_last_save_is_there_if_each_process_is_signalled_while_workers_start(path):
    loaders = ["forkserver-before-persistent", "spawn-after-epoch"]
    with Training("alone", 1, path, loaders) as job:
        while job.await_line("step") < EPOCH:
            pass
        time.sleep(0.3)
        job.preempt(each_process=True)
        assert job.process.returncode == 0


def test_a_spawned_worker_withstands_the_signal_while_it_exits(tmp_path, path):
    source = """
        import multiprocessing.connection, os, signal, threading

        if __name__ == "__main__":
            run = sk.Checkpointer(sys.argv[1], signals=[signal.SIGTERM])
            options = {"num_workers": 1, "multiprocessing_context": "spawn"}
            batches = iter(torch.utils.data.DataLoader([1], **options))
            next(batches)
            (worker,) = batches._workers

            def signal_until_it_is_gone():
                while not multiprocessing.connection.wait([worker.sentinel], 0.005):
                    os.kill(worker.pid, signal.SIGTERM)

            threading.Thread(target=signal_until_it_is_gone, daemon=True).start()
            assert list(batches) == []
            assert worker.exitcode != -signal.SIGTERM
    """
    run_program(tmp_path, source, path)


def test_ctrl_c_ends_the_rank_and_its_workers(path):
    with Training("alone", 1, path, FORKED) as job:
        job.await_line("step")
        os.killpg(job.processes()[0], signal.SIGINT)
        job.finish()
        assert "KeyboardInterrupt" in job.printed


def test_workers_do_not_outlive_a_killed_rank(path):
    with Training("alone", 1, path, [*FORKED, "forkserver-after-persistent"]) as job:
        job.await_line("step")
        pids = job.processes()
        job.process.kill()
        await_end(pids)


class Calls(torch.utils.data.Dataset):
    """Each item is what a function returns in the worker."""

    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.function()


def worker_calling(function):
    options = {"num_workers": 1, "batch_size": None, "multiprocessing_context": "fork"}
    return iter(torch.utils.data.DataLoader(Calls(function), **options))


def ignores_sigusr1():
    return signal.getsignal(signal.SIGUSR1) == signal.SIG_IGN


@pytest.mark.parametrize("form", [list, iter, min])
def test_workers_change_only_while_a_signal_is_caught(path, form):
    with sk.Checkpointer(path):
        assert not next(worker_calling(ignores_sigusr1))
    with sk.Checkpointer(path, signals=form([signal.SIGUSR1])) as run:
        assert next(worker_calling(ignores_sigusr1))
    assert not next(worker_calling(ignores_sigusr1))
    assert run.steps() == []


def test_a_loader_ends_a_worker_that_is_stuck(path, monkeypatch):
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.2)
    stuck = multiprocessing.get_context("fork").Event()
    with sk.Checkpointer(path, signals=[signal.SIGTERM]):
        batches = worker_calling(lambda: (stuck.set(), time.sleep(60)))
        assert stuck.wait(30)
        pid = batches._workers[0].pid
        del batches
        await_end([pid], 5)


def test_a_worker_can_end_a_program_that_it_runs(path):
    def run_and_end():
        with subprocess.Popen(["sleep", "5"]) as program:
            program.terminate()
        return program.returncode

    with sk.Checkpointer(path, signals=[signal.SIGTERM]):
        assert next(worker_calling(run_and_end)) == -signal.SIGTERM
