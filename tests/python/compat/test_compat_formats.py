"""The Hugging Face reader and writer, and `format_utils`."""

import collections
import json

import pytest
import torch
import torch.distributed as dist
from both import OURS, QUIET, STOCK, module, on_both
from checks import assert_same, counting, files_up_to, mlp, run_program
from ranks import on_ranks
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardkeep as sk
import shardkeep.compat as dcp

INDEX = "model.safetensors.index.json"
ONLY = "model-00001-of-00001.safetensors"
NUMBERS = {"0.weight": 1, "0.bias": 3, "2.weight": 3, "2.bias": 1}


def files_in(folder):
    return {file.name: load_file(file) for file in folder.glob("*.safetensors")}


@on_both
def test_the_writer_writes_one_file_and_an_index(package, path):
    dcp = module(package)
    turned = counting(2, 3).T
    state = {"net": mlp(), "turned": turned if package == OURS else turned.contiguous()}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(path)))
    flat = {f"net.{key}": value for key, value in mlp().state_dict().items()} | {"turned": turned}
    assert_same(files_in(path), {ONLY: flat})
    assert {file.name for file in path.iterdir()} == {ONLY, INDEX}
    assert json.loads((path / INDEX).read_text()) == {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in flat.values())},
        "weight_map": dict.fromkeys(flat, ONLY),
    }


@QUIET
@pytest.mark.parametrize("loader", [STOCK, OURS])
@pytest.mark.parametrize("saver", [STOCK, OURS])
def test_each_tensor_goes_to_its_numbered_file_and_back(path, saver, loader):
    writer = module(saver).HuggingFaceStorageWriter(str(path), fqn_to_index_mapping=NUMBERS)
    module(saver).async_save(mlp().state_dict(), storage_writer=writer).result()
    assert {name: set(tensors) for name, tensors in files_in(path).items()} == {
        "model-00001-of-00003.safetensors": {"0.weight", "2.bias"},
        "model-00003-of-00003.safetensors": {"0.bias", "2.weight"},
    }
    reader = module(loader).HuggingFaceStorageReader(str(path), thread_count=2)
    module(loader).load(state := mlp(1).state_dict(), storage_reader=reader)
    assert_same(state, mlp().state_dict())
    assert reader.read_metadata().state_dict_metadata.keys() == NUMBERS.keys()


@on_both
def test_the_reader_takes_a_file_without_an_index(package, tmp_path):
    dcp = module(package)
    save_file(mlp().state_dict(), tmp_path / ONLY)
    reader = dcp.HuggingFaceStorageReader(str(tmp_path))
    dcp.load(state := mlp(1).state_dict(), storage_reader=reader)
    assert_same(state, mlp().state_dict())
    assert_same(dcp.state_dict_loader._load_state_dict_from_keys(storage_reader=reader), state)


@on_both
def test_the_reader_takes_the_safetensors_beside_a_checkpoint(package, path):
    dcp = module(package)
    dcp.save({"w": counting(2)}, checkpoint_id=path)
    dcp.save({"w": counting(2) + 5}, storage_writer=dcp.HuggingFaceStorageWriter(str(path)))
    for reader, wanted in (dcp.HuggingFaceStorageReader, [5, 6]), (dcp.FileSystemReader, [0, 1]):
        dcp.load(state := {"w": torch.zeros(2)}, storage_reader=reader(str(path)))
        assert state["w"].tolist() == wanted


@on_both
def test_the_quantized_reader_applies_the_scales(package, tmp_path):
    dcp = module(package)
    saved = {"fc.weight": counting(4, 2), "fc.weight_scale_inv": torch.tensor([[2.0], [3.0]])}
    save_file(saved, tmp_path / ONLY)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(saved, ONLY)}))
    reader = dcp.QuantizedHuggingFaceStorageReader(str(tmp_path), block_size=2)
    dcp.load(state := {"fc.weight": torch.zeros(4, 2)}, storage_reader=reader)
    assert state["fc.weight"].flatten().tolist() == [0, 2, 4, 6, 12, 15, 18, 21]
    with pytest.raises(sk.Error if package == OURS else dcp.CheckpointException, match="Missing"):
        dcp.load({"absent": torch.zeros(1)}, storage_reader=reader)


def test_the_writer_replaces_older_weights_or_leaves_them_whole(tmp_path):
    def write(state, **options):
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path), **options))

    (tmp_path / "config.json").write_text("{}")
    save_file(mlp(1).state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(sk.ExistsError, match="would hide"):
        write({"other": counting(2)})
    write(mlp(2).state_dict())
    write(mlp().state_dict(), fqn_to_index_mapping=NUMBERS)
    names = {file.name for file in tmp_path.iterdir()}
    assert names == {"config.json", INDEX, *(f"model-0000{n}-of-00003.safetensors" for n in (1, 3))}

    with pytest.raises(sk.ArgumentError, match="lacks 'other'"):
        write({"other": counting(2)}, fqn_to_index_mapping=NUMBERS)
    with pytest.raises(sk.UnsupportedError, match="'step' is a int"):
        write({"w": counting(2), "step": 1})
    with files_up_to(1 << 16), pytest.raises(sk.StorageError):
        write(mlp(1).state_dict() | {"0.bias": torch.ones(1 << 18)}, fqn_to_index_mapping=NUMBERS)
    assert_same(sk.read(tmp_path), mlp().state_dict())


@on_both
@on_ranks(3)
def test_shards_become_whole_tensors_and_shards_again(package, tmp_path):
    dcp, mesh = module(package), init_device_mesh("cpu", (3,))
    wholes = {"w": counting(5, 4), "one": counting(1) + 7}
    state = {key: distribute_tensor(whole, mesh, [Shard(0)]) for key, whole in wholes.items()}
    joined, apart = str(tmp_path / "joined"), str(tmp_path / "apart")
    writer = dcp.HuggingFaceStorageWriter(joined, save_distributed=True, enable_consolidation=True)
    dcp.save(state, storage_writer=writer)
    assert_same(files_in(tmp_path / "joined"), {ONLY: wholes})

    # The ranks of a pipeline have different keys.
    state[f"stage{dist.get_rank()}"] = counting(2) + dist.get_rank()
    stages = {f"stage{rank}": counting(2) + rank for rank in range(3)}
    numbers = {"w": 1, "one": 1} | dict.fromkeys(stages, 2)
    writer = dcp.HuggingFaceStorageWriter(apart, numbers, save_distributed=True)
    dcp.save(state, storage_writer=writer)
    for placement in Shard(1), Replicate():
        got = {"w": distribute_tensor(torch.zeros(5, 4), mesh, [placement])}
        dcp.load(got, storage_reader=dcp.HuggingFaceStorageReader(apart))
        assert_same(got["w"].full_tensor(), wholes["w"])
    tools = module(package, "_consolidate_hf_safetensors")
    tools.consolidate_safetensors_files_on_every_rank(apart, str(tmp_path), numbers)
    name = "model-0000{}-of-00002.safetensors".format
    assert_same(files_in(tmp_path), {name(1): wholes, name(2): stages})
    assert json.loads((tmp_path / INDEX).read_text())["weight_map"]["stage2"] == name(2)


@on_both
def test_a_checkpoint_becomes_a_file_of_torch_save_and_back(package, path):
    dcp, tools = module(package), module(package, "format_utils")
    wanted = {"net": mlp().state_dict(), "groups": [{"lr": 0.5}], "step": 3}
    dcp.save(wanted | {"net": mlp()}, checkpoint_id=path)
    tools.dcp_to_torch_save(path, path / "whole.pt")
    assert_same(torch.load(path / "whole.pt"), wanted)
    dcp.save({"queue": collections.deque([1])}, checkpoint_id=path)
    tools.dcp_to_torch_save(path, path / "whole.pt")
    assert torch.load(path / "whole.pt", weights_only=False) == {"queue": collections.deque([1])}

    torch.save(wanted | {"step": 4}, path / "whole.pt")
    tools.torch_save_to_dcp(path / "whole.pt", path)
    dcp.load(state := {"net": mlp(1).state_dict(), "step": 0}, checkpoint_id=path)
    assert_same(state, {"net": wanted["net"], "step": 4})
    assert (path / ".metadata").exists()
    assert bool(list(path.glob("*.distcp"))) == (package == STOCK)


def test_format_utils_is_a_program(tmp_path):
    torch.save({"w": counting(2)}, tmp_path / "in.pt")
    source = """
        import runpy
        for sys.argv[1:] in [
            ["torch_to_dcp", sys.argv[1] + "/in.pt", sys.argv[1] + "/folder"],
            ["dcp_to_torch", sys.argv[1] + "/folder", sys.argv[1] + "/out.pt"],
            ["dcp_to_torch", sys.argv[1] + "/absent", sys.argv[1] + "/out.pt"],
        ]:
            runpy.run_module("shardkeep.compat.format_utils", run_name="__main__")
    """
    assert "absent" in run_program(tmp_path, source, tmp_path, status=1).stderr
    assert_same(torch.load(tmp_path / "out.pt"), {"w": counting(2)})


@on_both
@on_ranks(3)
def test_rank_0_sends_a_file_of_torch_save_to_the_shards(package, tmp_path):
    dcp, tools = module(package), module(package, "format_utils")
    if dist.get_rank() == 0:
        torch.save({"net": mlp().state_dict()}, tmp_path / "whole.pt")
    model = mlp(1)
    if package == OURS:
        # DCP's reader cannot broadcast into a DTensor.
        fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
    dcp.load(
        {"net": model},
        checkpoint_id=tmp_path / "whole.pt",
        storage_reader=tools.BroadcastingTorchSaveReader(),
        planner=tools.DynamicMetaLoadPlanner(),
    )
    options = module(STOCK, "state_dict").StateDictOptions(full_state_dict=True)
    assert_same(
        module(STOCK, "state_dict").get_model_state_dict(model, options=options), mlp().state_dict()
    )
