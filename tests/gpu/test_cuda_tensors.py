"""CUDA tensors of any dtype, strides and stream, in one process. torch is the oracle."""

import pytest
import torch
from checks import assert_same, run_program
from gpus import keep_busy, on_cpu
from safetensors.torch import load_file

import shardkeep as sk

DTYPES = (
    *(torch.bool, torch.uint8, torch.int16, torch.int64, torch.float8_e4m3fn, torch.float16),
    *(torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
)
VIEWS = {
    "whole": lambda t: t,
    "turned": lambda t: t.permute(2, 0, 1),
    "stepped": lambda t: t[::2, :, 1::3],
    "inner": lambda t: t[1:-1, 2:-1, 3:-2],
    "column": lambda t: t[:, :, 5],
    "element": lambda t: t[1, 2, 3],
    "empty": lambda t: t[:0],
}


def noise(seed, dtype, *shape):
    torch.manual_seed(seed)
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    limit = 2 if dtype is torch.bool else 256
    return torch.randint(limit, size, dtype=torch.uint8, device="cuda").view(dtype)


def bits(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).cpu().view(torch.uint8)


def save_in_background(state, path):
    sk.async_save(state, path).result()


@pytest.mark.parametrize("save", [sk.save, save_in_background])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_view_keeps_its_bits_and_a_load_touches_nothing_else(path, dtype, save):
    def bases(seed):
        return {name: noise(seed + i, dtype, 37, 129, 301) for i, name in enumerate(VIEWS)}

    saved, loaded, wanted = bases(0), bases(100), bases(100)
    save({name: view(saved[name]) for name, view in VIEWS.items()}, path)
    sk.load({name: view(loaded[name]) for name, view in VIEWS.items()}, path)
    read = sk.read(path)
    for name, view in VIEWS.items():
        view(wanted[name]).copy_(view(saved[name]))
        assert torch.equal(bits(loaded[name]), bits(wanted[name])), name
        assert torch.equal(bits(read[name]), bits(view(saved[name]))), name


@pytest.mark.parametrize("save", [sk.save, save_in_background])
def test_thousands_of_small_tensors_among_those_of_the_cpu(path, save):
    def make(seed):
        pieces = noise(seed, torch.int16, 3000 * 3001 // 2).split(list(range(1, 3001)))
        return {f"{i}": one.cpu() if i % 7 == 0 else one.clone() for i, one in enumerate(pieces)}

    save(make(0), path)
    sk.load(state := make(1), path)
    assert_same(state, make(0))


def test_expanded_conjugated_and_sparse_tensors(path):
    numbers = torch.randn(5, 7, dtype=torch.complex64, device="cuda")
    state = {
        "expanded": numbers[0].expand(3, 7),
        "conj": numbers.conj(),
        "neg": numbers.conj().imag,
    }
    state["sparse"] = numbers.real.relu().to_sparse()
    keep_busy()
    numbers += 1
    sk.save(state, path)
    assert_same(sk.read(path), on_cpu(state))


@pytest.mark.parametrize("target", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_a_load_casts_as_torch_does(path, target):
    saved = torch.randn(1500, 1501, device="cuda")
    sk.save({"a": saved, "b": saved + 1}, path)
    empty = torch.empty(1501, 1500, dtype=target, device="cuda")
    sk.load(state := {"a": empty.T.contiguous(), "b": empty.T}, path)
    assert_same(state, {"a": saved.to(target), "b": (saved + 1).to(target)})


def test_an_export_opens_in_the_stock_readers(tmp_path):
    state = {"w": torch.randn(1200, 1300, device="cuda").T, "b": torch.randn(3, device="cuda")}
    sk.export(state, tmp_path / "model.safetensors", dtype=torch.bfloat16)
    halved = {key: value.bfloat16().cpu() for key, value in state.items()}
    assert_same(load_file(tmp_path / "model.safetensors"), halved)
    sk.export(state, tmp_path / "model.pt")
    assert_same(torch.load(tmp_path / "model.pt"), on_cpu(state))


@pytest.mark.parametrize("save", [sk.save, save_in_background])
@pytest.mark.parametrize("own_stream", [False, True])
def test_calls_wait_for_the_callers_stream(path, save, own_stream):
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        state = {"w": torch.zeros(3 << 20, device="cuda")}
        keep_busy()
        state["w"].fill_(1)
        save(state, path)
        keep_busy()
        state["w"].fill_(2)
        sk.load(state, path)
        assert state["w"].unique().tolist() == [1]


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocators(tmp_path, allocator):
    program = """
        def make(seed):
            torch.manual_seed(seed)
            return {f"{n}": torch.randn(n, device="cuda") for n in (1, 999, 1 << 18, 30_000_001)}
        sk.async_save(make(0), sys.argv[1]).result()
        sk.load(state := make(1), sys.argv[1])
        torch.testing.assert_close(state, make(0), rtol=0, atol=0)
    """
    run_program(tmp_path, program, tmp_path / "c", PYTORCH_CUDA_ALLOC_CONF=allocator)


def test_a_save_and_a_load_of_cpu_tensors_do_not_start_cuda(tmp_path):
    program = """
        state = {"w": torch.ones(3), "rng": sk.RngState()}
        sk.async_save(state, sys.argv[1]).result()
        sk.load(state, sys.argv[1])
        assert not torch._C._cuda_hasPrimaryContext(0)
    """
    run_program(tmp_path, program, tmp_path / "c")
