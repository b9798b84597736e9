"""Models, optimizers, generators and CUDA graphs on one GPU."""

import mmap
from pathlib import Path

import pytest
import torch
from checks import assert_same, run_program
from gpus import Training, keep_busy

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")

GRAPHABLE = {
    "capturable": {"capturable": True},
    "fused": {"capturable": True, "fused": True},
    "sgd": {"optimizer": torch.optim.SGD, "momentum": 0.9},
}
OPTIMIZERS = GRAPHABLE | {"foreach": {}, "adafactor": {"optimizer": torch.optim.Adafactor}}


def values_in(path, **options):
    sk.load((training := Training(9, **options)).state, path)
    return training.values()


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_resumed_run_has_the_bits_of_the_whole_one(tmp_path, kind, deferred):
    whole, resumed = (Training(seed, 1024, **OPTIMIZERS[kind]) for seed in (0, 1))
    with sk.Checkpointer(tmp_path, deferred=deferred) as run:
        for step in range(3):
            keep_busy(0.02)
            whole.step()
            run.save(whole.state, step)
        whole.step()
    with sk.Checkpointer(tmp_path) as run:
        run.resume(resumed.state)
    resumed.step()
    assert_same(resumed.values(), whole.values())


def test_a_resume_needs_no_second_copy_of_the_optimizers_state(path):
    saved = Training(0, 2048)
    saved.step()
    sk.save(saved.state, path)
    moments = 2 * sum(parameter.nbytes for parameter in saved.model.parameters())
    for training, needed in (Training(1, 2048), moments), (saved, 0):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        sk.load(training.state, path)
        assert torch.cuda.max_memory_allocated() - before < needed + moments / 20


def test_a_model_on_the_meta_device_gets_memory_on_the_gpu(path):
    sk.save({"model": (saved := Training(0)).model}, path)
    sk.load({"model": (model := Training(1).model.to("meta"))}, path, device="cuda")
    assert_same(model.state_dict(), saved.model.state_dict())


def test_a_grad_scaler_and_a_generator(path):
    def make(seed):
        scaler = torch.amp.GradScaler(init_scale=2.0**seed)
        scaler.scale(torch.ones((), device="cuda"))
        return {"scaler": scaler, "generator": torch.Generator("cuda").manual_seed(seed)}

    def draw(state):
        return state["scaler"].get_scale(), torch.rand(
            9, device="cuda", generator=state["generator"]
        )

    draw(saved := make(3))
    sk.save(saved, path)
    sk.load(loaded := make(4), path)
    assert_same(draw(loaded), draw(saved))


def test_generators_that_are_loaded_before_cuda_starts_outlast_an_earlier_seed(tmp_path):
    torch.manual_seed(5)
    torch.rand(9, device="cuda")
    sk.save({"rng": sk.RngState()}, tmp_path / "c")
    program = """
        torch.manual_seed(6)
        sk.load({"rng": sk.RngState()}, sys.argv[1])
        print(torch.rand(3, device="cuda").tolist())
    """
    printed = run_program(tmp_path, program, tmp_path / "c").stdout
    assert printed.strip() == str(torch.rand(3, device="cuda").tolist())


@pytest.mark.parametrize("kind", GRAPHABLE)
def test_a_rollback_reaches_a_captured_step(path, kind):
    training = Training(0, **GRAPHABLE[kind])
    graph = training.graphed_step()
    sk.save(training.state, path)
    graph.replay()
    wanted = training.values()
    graph.replay()
    sk.load(training.state, path)
    graph.replay()
    assert_same(training.values(), wanted)


@pytest.mark.parametrize("saves_first", [False, True])
@pytest.mark.parametrize("kind", GRAPHABLE)
def test_a_captured_step_does_not_tear_a_deferred_save(tmp_path, kind, saves_first):
    options = GRAPHABLE[kind] | {"width": 2048}
    training = Training(0, **options)
    if saves_first:
        training.step()
        sk.async_save(training.state, tmp_path / "first", deferred=True).result()
    graph = training.graphed_step()
    for name in "abc":
        wanted = training.values()
        handle = sk.async_save(training.state, tmp_path / name, deferred=True)
        for _ in range(20):
            graph.replay()
        handle.result()
        assert_same(values_in(tmp_path / name, **options), wanted)


@pytest.mark.parametrize("deferred", [False, True])
def test_a_save_in_the_background_does_not_break_a_capture(tmp_path, deferred):
    program = """
        import time
        from gpus import Training
        training = Training(0, 4096)
        training.step()
        counter = torch.zeros((), device="cuda")
        handle = sk.async_save(training.state, sys.argv[1], deferred=sys.argv[2] == "True")
        with torch.cuda.stream(torch.cuda.Stream()):
            (graph := torch.cuda.CUDAGraph()).capture_begin()
            counter += 1
            while not handle.done():
                time.sleep(0.01)
            graph.capture_end()
        handle.result()
        graph.replay()
        assert counter.item() == 1
    """
    run_program(tmp_path, program, tmp_path / "c", deferred)


def test_freeing_a_model_under_a_deferred_save_leaves_a_whole_checkpoint(tmp_path):
    program = """
        from checks import assert_same
        from gpus import Training
        training = Training(0, 4096)
        training.step()
        sk.async_save(training.state, sys.argv[1], deferred=True).result()
        earlier = training.values()
        training.step()
        wanted = training.values()
        handle = sk.async_save(training.state, sys.argv[1], deferred=True, overwrite=True)
        for parameter in training.model.parameters():
            parameter.untyped_storage().resize_(0)
        torch.cuda.empty_cache()
        try:
            handle.result()
        except sk.Error:
            wanted = earlier
        sk.load((loaded := Training(1, 4096)).state, sys.argv[1])
        assert_same(loaded.values(), wanted)
    """
    run_program(tmp_path, program, tmp_path / "c")


@pytest.mark.parametrize("room", [0, 40 << 20, 1 << 30])
@pytest.mark.parametrize("kind", GRAPHABLE)
def test_a_captured_step_does_not_tear_a_snapshot_on_the_gpu(path, kind, room):
    options = GRAPHABLE[kind] | {"width": 2048}
    graph = (training := Training(0, **options)).graphed_step()
    wanted = training.values()
    handle = sk.async_save(training.state, path, device_memory=room)
    for _ in range(20):
        graph.replay()
    handle.result()
    assert_same(values_in(path, **options), wanted)


def test_a_snapshot_on_the_gpu_does_not_wait_for_the_gpu(tmp_path):
    (training := Training(0, 1024, fused=True, capturable=True)).step()
    sk.async_save(training.state, tmp_path / "first", device_memory=1 << 30).result()
    keep_busy(5)
    handle = sk.async_save(training.state, tmp_path / "second", device_memory=1 << 30)
    assert not torch.cuda.current_stream().query()
    handle.result()


def test_closing_frees_the_pinned_memory_and_the_snapshot(tmp_path):
    def taken():
        free, total = torch.cuda.mem_get_info()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        return torch.tensor([total - free, resident])

    state = {"w": torch.ones(256 << 20, dtype=torch.uint8, device="cuda")}
    sk.async_save(state, tmp_path / "first").result()
    sk.finish_saves()
    before = taken()
    with sk.Checkpointer(tmp_path / "run", device_memory=1 << 30) as run:
        run.save(state, 1).result()
        assert (taken() - before)[0] >= 256 << 20
    assert (taken() - before < 64 << 20).all()
