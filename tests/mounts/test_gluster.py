"""Ranks on two client mounts of one GlusterFS volume.

Each client caches names, attributes and small files for a second. So the tests have a client look
first, and look again straight after the other has made a change.
"""

import contextlib
import itertools
import os
import random
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from checks import assert_same
from file_systems import gluster
from hosts import HF, Job, error_of, export, load, resume, save, state_at, train, whole

import shardkeep as sk

ROUNDS = 10
KILLS = 30
CACHE_S = 1.5


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    with gluster(tmp_path_factory.mktemp("gluster")) as clients:
        yield clients


@pytest.fixture
def job(shared, clients):
    with Job(shared, clients) as job:
        yield job


@pytest.fixture
def swapped(shared, clients):
    """A second job, whose rank 0 is on the client of rank 1 of `job`."""
    with Job(shared, clients[::-1]) as job:
        yield job


@pytest.fixture
def folder(shared, clients):
    name = secrets.token_hex(4)
    (clients[0] / name).mkdir()
    return shared / name


def device_of(path):
    return os.stat(path).st_dev


def names_in(folder):
    return sorted(os.listdir(folder))


def listed(root):
    return [(info.step, info.condition) for info in sk.list_checkpoints(root)]


def has_any(folder, pattern):
    return any(folder.glob(pattern))


def write_small(write, path, step):
    write({"step": torch.tensor([step])}, path, overwrite=True)


def load_small(path):
    return int(sk.read(path)["step"])


def save_while_listing(path, step):
    """Saves while a thread lists the folder, as an earlier save's pruning or `ls` may."""

    def look():
        # A listing after the last write would put the size right.
        while not done.wait(0.001) and not has_any(path, "*-00001-*.shard"):
            pass

    done = threading.Event()
    with ThreadPoolExecutor() as pool:
        looking = pool.submit(look)
        try:
            save(path, step)
        finally:
            done.set()
        looking.result()


def begin_to_prune(checkpoint):
    """Leaves a checkpoint as a job does that is killed after the first step of a removal."""
    (checkpoint / "index.pb").rename(checkpoint / f"{checkpoint.name.split('-')[-1]}.discarded")


def test_each_rank_has_a_client_of_its_own(job, swapped, shared, clients):
    devices = [device_of(client) for client in clients]
    assert len({device_of(shared), *devices}) == 3
    assert job.run(device_of, shared) == devices
    assert swapped.run(device_of, shared) == devices[::-1]


def test_a_save_loads_at_once_where_it_was_just_missing(job, swapped, folder):
    for step in range(ROUNDS):
        path = folder / str(step) / "checkpoint"
        assert {kind for kind, _ in swapped.run(error_of, load, path)} == {sk.NotFoundError}
        job.run(save, path, step)
        assert swapped.run(load, path) == [step, step]


def test_a_save_succeeds_though_its_files_were_seen_half_written(job, folder):
    for step in range(ROUNDS):
        job.run(save_while_listing, folder / str(step), step)
        assert job.run(load, folder / str(step)) == [step, step]


def test_a_save_does_not_replace_that_of_the_other_client(job, swapped, folder):
    job.run(save, folder / "c", 1)
    assert {kind for kind, _ in swapped.run(error_of, save, folder / "c", 2)} == {sk.ExistsError}
    assert swapped.run(load, folder / "c") == [1, 1]


def test_an_overwrite_is_seen_by_clients_that_have_loaded_the_old_one(job, swapped, folder):
    for step in range(ROUNDS):
        job.run(save, folder / "c", step, overwrite=True)
        assert swapped.run(load, folder / "c") == [step, step]
        assert job.run(load, folder / "c") == [step, step]


@pytest.mark.parametrize(("write", "name"), [(sk.save, "c"), (sk.export, "model.safetensors")])
def test_a_job_on_one_client_does_not_load_what_was_replaced(shared, clients, folder, write, name):
    """The reader's ranks would agree on the old bytes, and so small a file is cached whole."""
    with Job(shared, clients[:1]) as writer, Job(shared, clients[1:]) as reader:
        for step in range(ROUNDS):
            writer.run(write_small, write, folder / name, step)
            assert reader.run(load_small, folder / name) == [step]


def test_clients_overwrite_in_turn_and_leave_nothing_behind(job, swapped, folder):
    job.run(save, folder / "once", 0)
    for step, writer in zip(range(ROUNDS), itertools.cycle([job, swapped])):
        writer.run(save, folder / "c", step, overwrite=True)
        assert writer.run(load, folder / "c") == [step, step]
    assert len(job.run(names_in, folder / "c")[0]) == len(job.run(names_in, folder / "once")[0])


def test_a_resume_takes_the_step_that_the_other_client_has_just_saved(job, swapped, folder):
    for step, writer in zip(range(ROUNDS), itertools.cycle([job, swapped])):
        assert writer.run(train, folder / "run", 1) == [step, step]
        for reader in (swapped, job):
            assert reader.run(resume, folder / "run") == [step + 1] * 2


@pytest.mark.parametrize("name", ["run", "run/latest"])
def test_a_load_of_a_run_takes_its_newest_step(job, swapped, folder, name):
    for step in range(1, ROUNDS):
        job.run(train, folder / "run", 1)
        assert swapped.run(load, folder / name) == [step, step]


def test_keep_last_prunes_what_either_client_saved(job, swapped, folder):
    for done, writer in zip(range(0, 3 * ROUNDS, 3), itertools.cycle([job, swapped])):
        assert writer.run(train, folder / "run", 3, keep_last=2) == [done, done]
        kept = [(done + 2, "committed"), (done + 3, "committed")]
        assert job.run(listed, folder / "run") == [kept, kept]
    for names in job.run(names_in, folder / "run"):
        assert len([name for name in names if name.startswith("step-")]) == 2


def test_a_pruning_that_the_other_client_began_is_finished(job, folder, clients):
    job.run(train, folder / "run", 2)
    first, second = (client / folder.name / "run" for client in clients)
    old, new = sk.list_checkpoints(second)
    begin_to_prune(first / old.name)
    sk.prune(second, keep_last=1)
    # The first prune may still see a checkpoint there, but must leave it fit to be cleared.
    time.sleep(CACHE_S)
    sk.prune(second, keep_last=1)
    assert names_in(first) == ["latest", new.name]


def test_a_file_is_exported_and_replaced(job, swapped, folder, clients):
    path = folder / "model.safetensors"
    for step in range(ROUNDS):
        job.run(export, path, step, overwrite=step > 0)
        assert swapped.run(load, path) == [step, step]
    assert job.run(names_in, folder) == [[path.name]] * 2
    data = (clients[1] / folder.name / path.name).read_bytes()
    assert_same(safetensors.torch.load(data), whole(ROUNDS - 1))


def test_a_hugging_face_folder_is_exported(job, swapped, folder, clients):
    for step in range(ROUNDS):
        job.run(export, folder / str(step), step, **HF)
        assert swapped.run(load, folder / str(step)) == [step, step]
    assert job.run(names_in, folder)[0] == sorted(map(str, range(ROUNDS)))
    files = sorted((clients[1] / folder.name / "0").glob("*.safetensors"))
    first, second = (safetensors.torch.load(file.read_bytes()) for file in files)
    assert_same(first | second, whole(0))


def test_a_hugging_face_folder_cannot_be_swapped_and_stays(job, swapped, folder):
    job.run(export, folder / "hf", 1, **HF)
    for kind, message in swapped.run(error_of, export, folder / "hf", 2, overwrite=True, **HF):
        assert kind is sk.UnsupportedError, message
        assert "Choose another path" in message
    assert job.run(load, folder / "hf") == [1, 1]
    assert swapped.run(names_in, folder)[0] == ["hf"]


def note(log, step):
    if dist.get_rank() == 0:
        with log.open("a") as out:
            out.write(f"{step}\n")


def train_endlessly(root, first, log):
    class Announce(sk.Callbacks):
        def on_committed(self, label, report):
            note(log, label.step)

    checkpointer = sk.Checkpointer(root, keep_last=2, quiet=True, callbacks=Announce())
    assert checkpointer.resume(state_at(0)).step == first
    for step in itertools.count(first + 1):
        checkpointer.save(state_at(step), step)


def overwrite_endlessly(path, first, log):
    for step in itertools.count(first + 1):
        save(path, step, overwrite=True)
        note(log, step)


def wait_for_a_commit(job, log):
    deadline = time.monotonic() + 30
    while not log.read_text():
        assert job.is_busy(), job.results()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def kill_while_it_saves(job, endlessly, path, first, log, choices):
    """Kills a job at a random moment. Returns the last step that it reported as committed."""
    log.write_text("")
    job.start(endlessly, path, first, log)
    wait_for_a_commit(job, log)
    time.sleep(choices.uniform(0, 0.3))
    assert job.is_busy(), job.results()
    if choices.random() < 0.5:
        # The other rank gets time to clear up.
        job.kill([choices.randrange(2)])
        time.sleep(choices.uniform(0, 0.1))
    job.kill()
    return int(log.read_text().split()[-1])


def test_a_run_that_is_being_saved_is_listed_whole(job, folder, clients, tmp_path):
    """A client that has seen a ticket empty must not take the index that it becomes for damaged."""
    (log := tmp_path / "log").touch()
    job.start(train_endlessly, folder / "run", 0, log)
    wait_for_a_commit(job, log)
    promised, deadline = 0, time.monotonic() + 60
    while promised < 3 * ROUNDS:
        assert job.is_busy(), job.results()
        assert time.monotonic() < deadline
        promised = int(log.read_text().split()[-1])
        found = sk.list_checkpoints(clients[1] / folder.name / "run")
        assert [info.damage for info in found if info.damage] == []
        assert max(info.step for info in found if info.condition == "committed") >= promised


@pytest.mark.parametrize(
    ("endlessly", "newest_of", "tickets"),
    [
        (train_endlessly, resume, "*/*.pending"),
        (overwrite_endlessly, load, "*.pending"),
    ],
    ids=["run", "overwrite"],
)
def test_killed_jobs_lose_nothing_that_they_have_committed(
    shared, clients, folder, tmp_path, endlessly, newest_of, tickets
):
    choices, path = random.Random(1), folder / "killed"
    newest = interrupted = 0
    with contextlib.ExitStack() as jobs:
        job = jobs.enter_context(Job(shared, clients))
        for _ in range(KILLS):
            # The next job is up before the kill, so that it looks while the caches are still warm.
            clients = clients[::-1]
            heir = jobs.enter_context(Job(shared, clients))
            heir.run(os.getpid)
            promised = kill_while_it_saves(job, endlessly, path, newest, tmp_path / "log", choices)
            job = heir
            newest, other = job.run(newest_of, path)
            assert newest == other
            # The job may have died between a commit and reporting it.
            assert newest - promised in (0, 1)
            interrupted += job.run(has_any, path, tickets)[0]
        assert len(job.run(names_in, path)[0]) < 10
    print(f"{KILLS} kills, {interrupted} of which left an unfinished save, in {newest} steps")
    assert interrupted > KILLS // 8
