"""Background saves and the Checkpointer."""

import contextlib
import gc
import logging
import os
import signal
import threading
import weakref

import pytest
import torch
from checks import assert_same, counting, mlp, run_program, train, warns_on_rank_0
from ranks import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep as sk


def trainer(seed=0):
    model = mlp(seed)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters())}


def test_the_state_may_change_at_once_and_is_not_kept_alive(path):
    state = trainer() | {"w": counting(1 << 22), "n": [1]}
    handle = sk.async_save(state, path)
    state["w"].zero_()
    state["n"].append(2)
    model = weakref.ref(state.pop("model"))
    gc.collect()
    assert model() is None
    assert handle.result().bytes_written > 1 << 24
    assert handle.done()
    assert_same(sk.read(path, ["w", "n"]), {"w": counting(1 << 22), "n": [1]})


@on_ranks(2)
def test_the_optimizers_step_waits_for_a_deferred_save(path):
    rank, state = torch.distributed.get_rank(), trainer()
    train(state["model"], state["optim"])
    sk.async_save(state, path / "wanted").result()
    if rank == 1:
        # Nothing is copied until both have joined, and by then rank 0 is in its step.
        torch.distributed.barrier()
        threading.Event().wait(0.3)
    handle = sk.async_save(state, path / "deferred", deferred=True)
    if rank == 0:
        torch.distributed.barrier()
    train(state["model"], state["optim"], 2)
    handle.result()
    assert_same(sk.read(path / "deferred"), sk.read(path / "wanted"))
    assert len(state["optim"]._optimizer_step_pre_hooks) == 1


@on_ranks(2)
def test_device_memory_leaves_tensors_of_the_cpu_to_the_call(path):
    state = {"w": counting(1 << 22), "n": 3}
    handle = sk.async_save(state, path, device_memory=torch.distributed.get_rank() << 30)
    state["w"].zero_()
    handle.result()
    assert_same(sk.read(path), {"w": counting(1 << 22), "n": 3})


@pytest.mark.filterwarnings("ignore:a save in the background failed")
def test_a_negative_device_memory_is_refused(path):
    with pytest.raises(sk.ArgumentError, match="device_memory"):
        sk.async_save({"n": 1}, path, device_memory=-1).result()


def free_after_rebinding(weight):
    storage, weight.data = weight.untyped_storage(), torch.empty(0)
    storage.resize_(0)


FREEING = {
    "resize": lambda weight: weight.untyped_storage().resize_(0),
    "rebind": free_after_rebinding,
    "share": lambda weight: weight.share_memory_(),
}


@pytest.mark.parametrize("how", FREEING)
@on_ranks(2)
def test_a_deferred_save_keeps_memory_that_the_trainer_frees(path, how):
    torch.manual_seed(0)
    model = torch.nn.Linear(4096, 2560)
    expected = model.weight.detach().clone()
    state = {"model": model, "optim": torch.optim.SGD(model.parameters())}
    sk.async_save(state, path / "first").result()
    # Rank 0 cannot begin its copy before rank 1 has come.
    if torch.distributed.get_rank() == 1:
        torch.distributed.barrier()
    handle = sk.async_save(state, path / "second", deferred=True)
    FREEING[how](model.weight)
    if torch.distributed.get_rank() == 0:
        torch.distributed.barrier()
    handle.result()
    assert_same(sk.read(path / "second")["model"]["weight"], expected)


def test_a_deferred_save_leaves_the_parameters_where_they_are(path):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    before = [parameter.data_ptr() for parameter in model.parameters()]
    for _ in range(2):
        handle = sk.async_save({"m": model, "o": optimizer}, path, overwrite=True, deferred=True)
        train(model, optimizer)
        assert not any(map(torch._C._is_cow_tensor, model.parameters()))
        assert [parameter.data_ptr() for parameter in model.parameters()] == before
        handle.result()


def test_a_save_does_not_copy_a_lazy_clone(path):
    clone = (original := torch.ones(3))._lazy_clone()
    sk.save({"clone": clone}, path)
    assert torch._C._is_cow_tensor(clone)
    assert_same(sk.read(path)["clone"], original)


@on_ranks(2)
def test_a_dtensor_that_changes_too_early_fails_a_deferred_save(path):
    model = fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,)))
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
    sk.async_save(state, path / "first").result()
    rank = torch.distributed.get_rank()
    if rank == 1:
        torch.distributed.barrier()
    handle = sk.async_save(state, path / "second", deferred=True)
    if rank == 0:
        # It changes no element, so only the version counter can tell.
        model[0].weight.detach().mul_(1)
    with warns_on_rank_0("background"):
        if rank == 0:
            torch.distributed.barrier()
        with pytest.raises(sk.MismatchError, match=r"'model\.0\.weight' changed"):
            handle.result()


def test_a_failure_that_nobody_asks_for_fails_the_next_save_or_the_exit(tmp_path, path):
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        too_large = {"w": torch.ones(1 << 20)}
        sk.async_save(too_large, sys.argv[1] + "-first")
        try:
            sk.save({"n": 1}, sys.argv[1])
        except sk.StorageError as error:
            print(error)
        sk.Checkpointer(sys.argv[1]).save({"n": 2}, 5)
        sk.async_save(too_large, sys.argv[1] + "-last")
    """
    result = run_program(tmp_path, source, path, status=1)
    assert "in the background failed" in result.stdout
    assert "CheckpointWarning" in result.stderr
    assert "-last" in result.stderr.splitlines()[-1]
    assert sk.read(path) == {"n": 2}


def test_forked_loader_workers_are_safe_during_a_save(tmp_path, path):
    source = """
        import threading
        import torch.distributed as dist

        class Held(sk.Callbacks):
            def on_committed(self, label, report):
                assert release.wait(200)

        class Data(torch.utils.data.Dataset):
            def __getitem__(self, index):
                try:
                    sk.save({"n": 1}, sys.argv[1] + "/from a worker")
                except sk.ArgumentError:
                    return sk.read(sys.argv[1] + "/data")["n"] + index

        dist.init_process_group("gloo")
        sk.save({"n": 10}, sys.argv[1] + "/data")
        release = threading.Event()
        with sk.Checkpointer(sys.argv[1] + "/run", callbacks=Held()) as run:
            for step in range(3):
                release.clear()
                run.save({"w": torch.full((1 << 23,), step)}, step)
                loader = torch.utils.data.DataLoader(
                    Data(), sampler=range(4), num_workers=2, multiprocessing_context="fork"
                )
                assert [batch.item() for batch in loader] == [10, 11, 12, 13]
                release.set()
                run.wait()
    """
    assert "CheckpointWarning" not in run_program(tmp_path, source, path, ranks=2).stderr
    assert sk.read(path / "run")["w"].unique().tolist() == [2]


def test_a_run_resumes_keeps_and_logs(path, caplog):
    caplog.set_level(logging.INFO, "shardkeep")
    state = trainer() | {"seen": 0}
    with sk.Checkpointer(path, keep_last=1, keep_best=1, metric="loss", every_steps=2) as run:
        fresh = run.resume(state)
        assert (fresh.step, fresh.source, fresh.path) == (0, "fresh", None)
        for step in range(1, 9):
            state["seen"] = step
            if run.is_due(step):
                run.save(state, step, epoch=1, metrics={"loss": torch.tensor(abs(step - 4.0))})
            if step == 2:
                run.pin(2)
    assert run.steps() == [2, 4, 8]
    assert [(c.pinned, c.metrics["loss"]) for c in run.checkpoints()] == [(1, 2), (0, 0), (0, 4)]
    assert "saved step 8" in caplog.text

    resumed = sk.Checkpointer(path).resume(state := trainer(1) | {"seen": 0})
    assert (resumed.step, resumed.source, resumed.epoch, state["seen"]) == (8, "run", 1, 8)
    tuned = sk.Checkpointer(path / "next").resume(
        state := trainer(1) | {"seen": 0}, initial=path, initial_rules={"parts": ["model"]}
    )
    assert (tuned.step, tuned.source, state["seen"]) == (0, "initial", 0)
    assert_same(state["model"].state_dict(), mlp(0).state_dict())


def test_damage_is_a_warning_and_the_older_checkpoint_is_whole(path):
    saved = trainer()
    with sk.Checkpointer(path, background=False) as run:
        for step in 1, 2:
            train(saved["model"], saved["optim"])
            newest = run.save(saved, step).result().path
    (shard,) = (path / newest).glob("*.shard")
    shard.write_bytes(b"\1\2" + shard.read_bytes()[2:])
    with torch.device("meta"):
        state = trainer()
    with pytest.warns(sk.CheckpointWarning, match="STEP 2 IS DAMAGED"):
        resumed = sk.Checkpointer(path).resume(state)
    assert_same(sk.gather(state), sk.read(resumed.path))
    assert resumed.step == 1


def test_callbacks(path):
    calls = []

    class Noting(sk.Callbacks):
        def on_save_start(self, label):
            assert label.step != 2, "not this one"

        def on_state_captured(self, label, state, extras):
            extras["keys"] = set(state)

        def on_committed(self, label, report):
            calls.append(("committed", label.tag, report.bytes_written > 0))

        def on_failed(self, label, error):
            calls.append(("failed", label.step, type(error)))

        def on_state_read(self, state, extras):
            calls.append(("read", state, extras))

        def on_load_end(self, result):
            calls.append(("end", result.step))

    with sk.Checkpointer(path, callbacks=Noting()) as run:
        run.save({"n": 5}, 1, tag="first")
        with pytest.raises(sk.Error, match="not this one"):
            run.save({"n": 6}, 2)
        run.resume({"n": 0})
    assert calls == [
        ("committed", "first", True),
        ("failed", 2, sk.Error),
        ("read", {"n": 5}, {"keys": {"n"}}),
        ("end", 1),
    ]


def test_a_signal_makes_a_save_due(path):
    with sk.Checkpointer(path, signals=[sk.preemption_signal()]) as run:
        assert run.is_due(1) is None
        os.kill(os.getpid(), signal.SIGUSR1)
        assert run.is_due(2) == "signal"


def test_progress_is_told(path):
    seen = []
    sk.save({"w": counting(1 << 22)}, path, on_progress=lambda *counts: seen.append(counts))
    assert seen[-1][0] == seen[-1][1] >= 1 << 24


@pytest.mark.parametrize("background", [False, True])
@on_ranks(2)
def test_on_committed_runs_on_rank_0_before_the_save_ends(tmp_path, background):
    def save(path, on_committed):
        state = {"w": counting(3)}
        if background:
            return sk.async_save(state, path, on_committed=on_committed).result()
        return sk.save(state, path, on_committed=on_committed)

    save(tmp_path / "draft", lambda: (tmp_path / "draft").rename(tmp_path / "final"))
    assert sk.read(tmp_path / "final")["w"].tolist() == [0, 1, 2]
    warning = warns_on_rank_0("division") if background else contextlib.nullcontext()
    with warning, pytest.raises(sk.Error, match=r"`on_committed` failed.*division"):
        save(tmp_path / "stays", lambda: 1 / 0)
    assert not sk.verify(tmp_path / "stays").damage
