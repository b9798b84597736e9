"""`read` and the tools work in a process that cannot import torch. Here torch is the oracle."""

import functools

import numpy as np
import pytest
import torch
from checks import assert_same, counting, mlp
from no_torch import FROZEN, ML_DTYPES, run_without_torch
from ranks import launcher
from safetensors.torch import save_file

import shardkeep as sk

NUMPY_DTYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64
    complex64 complex128"""


@pytest.fixture
def without_torch(tmp_path):
    return functools.partial(run_without_torch, tmp_path)


def as_tensors(tree):
    if isinstance(tree, dict):
        return {key: as_tensors(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [as_tensors(value) for value in tree]
    assert type(tree) is np.ndarray
    return torch.from_numpy(tree)


def test_the_frozen_checkpoint_reads_as_arrays(without_torch):
    keys = ["rows", "tied", "blocks", "strided", "replicated", "flat", "scalar", "empty", "list"]
    keys += [f"dtypes.{name}" for name in NUMPY_DTYPES.split()]
    got = without_torch(f"result = sk.read(FROZEN, {keys})")
    assert_same(as_tensors(got), sk.read(FROZEN, keys))
    assert got["tied"] is got["rows"]


def test_plain_values_and_each_ranks_own(without_torch):
    shown, own = without_torch("""
        got = sk.read(FROZEN, ["values", "own"], allow_pickle=True)
        result = repr(got["values"]), got["own"]
    """)
    substitutes = {
        torch.Size: (2,),
        torch.dtype: sk.Opaque("torch.bfloat16"),
        torch.device: sk.Opaque("torch.device('cuda:3')"),
    }
    values = sk.read(FROZEN, ["values"], allow_pickle=True)["values"]
    assert shown == repr([substitutes.get(type(value), value) for value in values])
    assert_same([as_tensors(own.all[r]["t"]) for r in range(4)], [counting(n) for n in range(1, 5)])


@pytest.mark.parametrize(("name", "write"), [("a.safetensors", save_file), ("a.pt", torch.save)])
def test_other_tools_files(without_torch, tmp_path, name, write):
    state = dict(mlp().state_dict(), step=torch.tensor(3), mask=counting(2, 3) > 2)
    if write is torch.save:
        state["transposed"] = counting(2, 3, dtype=torch.float16).T
    write(state, tmp_path / name)
    assert_same(as_tensors(without_torch(f"result = sk.read({name!r})")), state)


def test_a_dtype_that_nothing_holds_is_refused(without_torch):
    source = f"""
        for name in {ML_DTYPES.split()}:
            with pytest.raises(sk.UnsupportedError, match=f"{{name}} needs torch or .*ml_dtypes"):
                sk.read(FROZEN, [f"dtypes.{{name}}"])
        for name in "complex32", "bits8", "uint4", "int4", "float4_e2m1fn_x2":
            with pytest.raises(sk.UnsupportedError, match=f"{{name}}. Install torch"):
                sk.read(FROZEN, [f"dtypes.{{name}}"])
    """
    without_torch(source, ("torch", "ml_dtypes"))


def test_only_tensors_need_numpy(without_torch):
    source = """
        assert sk.verify(FROZEN).damage == []
        assert sk.read(FROZEN, ["keyed"])["keyed"].all == {0: 0, 1: 10}
        with pytest.raises(sk.UnsupportedError, match="float32 needs torch or .*numpy"):
            sk.read(FROZEN, ["rows"])
    """
    without_torch(source, ("torch", "numpy"))


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_packed_tensors_stay_their_parts(without_torch, tmp_path):
    quantized = torch.quantize_per_tensor(counting(4), 0.5, 1, torch.qint8)
    sk.save({"sparse": torch.eye(2).to_sparse(), "quantized": quantized}, tmp_path / "packed")
    got = without_torch("result = sk.read('packed')")
    assert got["sparse"].pop("__class__").name == "torch.sparse_coo"
    assert got["quantized"].pop("__class__").details == [0.5, 1]
    sparse = {"indices": torch.tensor([[0, 1], [0, 1]]), "values": torch.ones(2)}
    wanted = {"sparse": sparse, "quantized": {"integers": quantized.int_repr()}}
    assert_same(as_tensors(got), wanted)


def test_the_tools(without_torch, tmp_path):
    state = {"w": counting(3, 4) / 7}
    with sk.Checkpointer(tmp_path / "run") as run:
        for step in (1, 2):
            run.save(state, step)
    without_torch("""
        assert [info.step for info in sk.list_checkpoints("run")] == [1, 2]
        assert [info.step for info in sk.prune("run", keep_last=1)] == [1]
        assert sk.verify("run", group=sk.ALONE).damage == []
        sk.convert("run", "half.pt", dtype="bfloat16")
        sk.convert("run", "hf", format="hf", assets=[{"vocab.txt": "a"}])
        assert not sk.diff("run", "hf").differences
        assert sk.diff("run", "half.pt").differences
        with pytest.raises(sk.NotFoundError):
            sk.read("absent")
        with pytest.raises(sk.ArgumentError, match="`group` must be"):
            sk.verify("run", group=3)
        if os.fork() == 0:
            os._exit(len(sk.verify("run").damage))
        assert os.wait()[1] == 0
    """)
    assert_same(torch.load(tmp_path / "half.pt", weights_only=True), {"w": state["w"].bfloat16()})
    assert (tmp_path / "hf/vocab.txt").read_text() == "a"


@pytest.mark.mpi
def test_ranks_of_mpirun_share_a_conversion(without_torch, tmp_path):
    sk.save({"w": counting(5, 3)}, tmp_path / "source")
    without_torch("sk.convert('source', 'copy')", start=launcher("mpirun", 2))
    assert_same(sk.read(tmp_path / "copy"), {"w": counting(5, 3)})


def test_the_other_names_say_that_they_need_torch(without_torch):
    names = without_torch(f"""
        import pydoc
        from shardkeep import *

        assert "list_checkpoints" in pydoc.render_doc(sk)
        assert not hasattr(sk, "no_such_name")
        for name in set({sk.__all__}) - set(sk.__all__):
            with pytest.raises(ImportError, match=f"shardkeep.{{name}} needs torch"):
                exec(f"from shardkeep import {{name}}")
        with pytest.raises(ImportError, match="needs torch"):
            import shardkeep.compat
        result = sk.__all__
    """)
    assert {"read", "Error", "PerRank", "S3Store", "Location", "SaveReport"} <= set(names)
    assert not {"save", "load", "Checkpointer", "Sharded"} & set(names)


def test_a_broken_torch_does_not_pass_for_an_absent_one(without_torch, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("import its_dependency")
    with pytest.raises(AssertionError, match="No module named 'its_dependency'"):
        without_torch("", absent=())
