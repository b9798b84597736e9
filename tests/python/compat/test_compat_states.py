"""What one process may save and load, and what `read_metadata` then tells."""

import collections
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as stock
from both import OURS, QUIET, STOCK, Holder, module, on_both
from checks import assert_same, counting, mlp, train

import shardkeep as sk
import shardkeep.compat as dcp


@on_both
@pytest.mark.parametrize("style", ["keywords", "positional", "older", "fsspec", "memory"])
def test_each_way_to_name_the_storage(package, path, style):
    dcp, fsspec = module(package), module(package, "_fsspec_filesystem")
    saved = {"net": mlp().state_dict(), "list": [3], "text": "new", "own": Holder(raw=b"new")}
    state = {"net": mlp(1).state_dict(), "list": [0], "text": "", "own": Holder(raw=b"")}
    writer = dcp.FileSystemWriter(path, thread_count=2, single_file_per_rank=False)
    reader = dcp.FileSystemReader(path)
    if style == "fsspec":
        writer, reader = fsspec.FsspecWriter(str(path)), fsspec.FsspecReader(str(path))
    if style == "memory":
        writer = fsspec.FsspecWriter(f"memory://{path}", sync_files=False)
        reader = fsspec.FsspecReader(f"memory://{path}")
    if style == "older":
        del saved["own"], state["own"]
        dcp.save_state_dict(saved, writer, None, 0, True)
        dcp.load_state_dict(state, reader, None, 0, True)
    elif style == "positional":
        dcp.save(saved, writer)
        dcp.load(state, reader)
    else:
        dcp.save(saved, storage_writer=writer)
        dcp.load(state, storage_reader=reader)
    for tree in saved, state:
        tree["own"] = tree.get("own", Holder()).held
    assert_same(state, saved)
    assert "net.0.bias" in reader.read_metadata().state_dict_metadata
    assert path.exists() == (style != "memory")
    if path.exists():
        assert bool(list(path.glob("*.distcp"))) == (package == STOCK)


@on_both
def test_checkpoint_id_wins_over_the_path_of_the_storage(package, tmp_path):
    dcp = module(package)
    writer, reader = dcp.FileSystemWriter(tmp_path / "no"), dcp.FileSystemReader(tmp_path / "no")
    dcp.save({"n": 1}, checkpoint_id=tmp_path / "yes", storage_writer=writer)
    dcp.load(state := {"n": 0}, checkpoint_id=tmp_path / "yes", storage_reader=reader)
    assert state == {"n": 1}
    assert writer.path == reader.path == tmp_path / "yes"
    assert not (tmp_path / "no").exists()


@on_both
def test_states_with_nothing_in_them(package, path):
    dcp = module(package)
    dcp.save({}, checkpoint_id=path)
    dcp.load({}, checkpoint_id=path)
    dcp.save({"own": Holder()}, checkpoint_id=path)
    dcp.load(state := {"own": (own := Holder())}, checkpoint_id=path)
    assert (state["own"], own.loads) == (own, 1)
    dcp.save({"n": 1}, checkpoint_id=path)
    dcp.load({}, checkpoint_id=path)


@on_both
def test_a_partial_load_may_find_nothing(package, path):
    dcp = module(package)
    dcp.save({"n": 1}, checkpoint_id=path)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    if package == OURS:
        with pytest.raises(sk.MismatchError, match="No key matches"):
            dcp.load({"m": 0}, checkpoint_id=path, planner=planner)
    dcp.load(state := {"m": 0, "n": 0}, checkpoint_id=path, planner=planner)
    assert state == {"m": 0, "n": 1}
    assert list(planner.metadata.state_dict_metadata) == ["n"]
    assert planner.metadata.version == stock.filesystem.CURRENT_DCP_VERSION


@on_both
def test_the_dicts_of_get_state_dict_are_filled_in_place(package, path):
    dcp, tools = module(package), module(package, "state_dict")
    first, second = mlp(), mlp(1)
    trained = torch.optim.Adam(first.parameters(), lr=0.25)
    train(first, trained)
    saved = tools.get_state_dict(first, trained)
    dcp.save({"net": saved[0], "optim": saved[1]}, checkpoint_id=path)
    fresh = torch.optim.Adam(second.parameters())
    weights, moments = tools.get_state_dict(second, fresh)
    dcp.load({"net": weights, "optim": moments}, checkpoint_id=path)
    tools.set_state_dict(second, fresh, model_state_dict=weights, optim_state_dict=moments)
    assert_same(tools.get_state_dict(second, fresh), saved)


@on_both
def test_a_submodule_loads_alone_and_frozen_weights_stay_out(package, path):
    dcp, tools = module(package), module(package, "state_dict")
    dcp.save({"net": mlp().state_dict()}, checkpoint_id=path)
    model = mlp(1)
    model[0].requires_grad_(False)
    options = tools.StateDictOptions(ignore_frozen_params=True, strict=False)
    dcp.load(
        state := {"net": tools.get_model_state_dict(model, options=options)}, checkpoint_id=path
    )
    tools.set_model_state_dict(model, state["net"], options=options)
    assert_same(model[2].state_dict(), mlp()[2].state_dict())
    assert_same(model[0].state_dict(), mlp(1)[0].state_dict())


@on_both
def test_a_subclass_of_dict_is_given_its_values(package, path):
    dcp = module(package)
    dcp.save({"w": counting(2), "inner": {"n": 1, "w": counting(3)}, "n": 2}, checkpoint_id=path)
    state = collections.UserDict(w=torch.ones(2), inner={"n": 0, "w": torch.ones(3)}, n=0)
    dcp.load(state, checkpoint_id=path)
    assert_same(dict(state), {"w": counting(2), "inner": {"n": 1, "w": counting(3)}, "n": 2})


@on_both
@pytest.mark.parametrize("cached", [False, True])
def test_a_background_save_takes_the_state_of_the_call(package, path, cached):
    dcp, saver = module(package), module(package, "state_dict_saver")
    # DCP's cache is pinned memory, which needs a GPU.
    writer = dcp.FileSystemWriter(path, cache_staged_state_dict=cached and package == OURS)
    kind = saver.AsyncCheckpointerType.THREAD
    for step in 1, 2:
        saved = {"w": torch.full((4,), float(step))}
        future = saver.async_save(saved, storage_writer=writer, async_checkpointer_type=kind)
        saved["w"].zero_()
        future.result()
        dcp.load(saved, checkpoint_id=path)
        assert saved["w"].tolist() == [step] * 4


def test_meta_tensors_are_replaced_only_by_what_was_loaded(path):
    saved = {"net": mlp().state_dict(), "list": [counting(2), 1], "pair": (counting(3), 2)}
    dcp.save(saved, checkpoint_id=path)
    meta = torch.empty(2, device="meta")
    weights = mlp(1).to("meta").state_dict()
    state = {"net": weights, "list": [meta, 0], "pair": (meta.new_empty(3), 0), "absent": meta}
    with pytest.raises(sk.MismatchError, match="absent"):
        dcp.load(state, checkpoint_id=path)
    assert state["list"][0] is meta
    assert weights["0.bias"].is_meta

    dcp.load(state, checkpoint_id=path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert state.pop("absent") is meta
    assert state["net"] is weights
    assert_same(state, saved)


def trainers_state():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    return {
        "net": model.state_dict(),
        "optim": optimizer.state_dict(),
        "list": [counting(2, dtype=torch.int16), {"n": 1}],
        "config": collections.OrderedDict(depth=2, sizes=[1, 2]),
        "raw": io.BytesIO(b"a"),
        "none": None,
    }


@QUIET
@pytest.mark.parametrize("saver", [STOCK, OURS])
def test_read_metadata_tells_what_dcp_would(tmp_path, saver):
    stock.save(trainers_state(), checkpoint_id=tmp_path / "oracle")
    wanted = stock.FileSystemReader(tmp_path / "oracle").read_metadata()
    module(saver).save(trainers_state(), checkpoint_id=tmp_path / "tested")
    reader = dcp.FileSystemReader(tmp_path / "tested")
    got = reader.read_metadata()
    assert type(got) is stock.Metadata
    assert got.planner_data == wanted.planner_data
    assert got.state_dict_metadata.keys() == wanted.state_dict_metadata.keys()
    for key, entry in wanted.state_dict_metadata.items():
        if isinstance(entry, stock.TensorStorageMetadata):
            entry.properties = type(entry.properties)(entry.properties.dtype)
        assert got.state_dict_metadata[key] == entry
    assert got.storage_meta.checkpoint_id == tmp_path / "tested"
    assert got.storage_meta.load_id == reader.load_id


@on_both
def test_chosen_keys_load_into_an_empty_dict(package, path):
    module(package).save(saved := trainers_state(), checkpoint_id=path)
    from_keys = module(package, "state_dict_loader")._load_state_dict_from_keys
    assert_same(from_keys("net", checkpoint_id=path), {"net": saved["net"]})
    got = from_keys({"optim.param_groups", "list"}, checkpoint_id=path)
    groups = saved["optim"]["param_groups"]
    assert_same(got, {"optim": {"param_groups": groups}, "list": saved["list"]})
    assert from_keys("optim.state", checkpoint_id=path)["optim"]["state"].keys() == set("0123")


@QUIET
def test_torchs_own_load_reads_through_the_reader(path):
    dcp.save({"w": counting(2, 3), "groups": [{"lr": 0.5}]}, checkpoint_id=path)
    state = {"w": torch.zeros(2, 3), "groups": [{"lr": 0}]}
    stock.load(state, storage_reader=dcp.FileSystemReader(path))
    assert_same(state, {"w": counting(2, 3), "groups": [{"lr": 0.5}]})


class Marker:
    """Unpickling this object makes the file `path`."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


class Passive(stock.DefaultLoadPlanner):
    def commit_tensor(self, read_item, tensor):
        pass


@QUIET
@pytest.mark.parametrize("saver", [STOCK, OURS])
def test_no_call_runs_a_pickle_unasked(tmp_path, path, saver):
    state = {"own": Marker(marker := tmp_path / "ran"), "groups": [{"lr": 1}]}
    module(saver).save(state, checkpoint_id=path, **{"allow_pickle": True} if saver == OURS else {})
    metadata = dcp.FileSystemReader(path).read_metadata()
    assert metadata.state_dict_metadata.keys() == {"own", "groups.0.lr"}
    tools = module(OURS, "format_utils")
    torch.save(state, tmp_path / "in.pt")
    for call in [
        lambda: dcp.load({"own": None}, checkpoint_id=path),
        lambda: dcp.load({"own": None}, checkpoint_id=path, planner=Passive()),
        lambda: dcp.state_dict_loader._load_state_dict_from_keys(checkpoint_id=path),
        lambda: tools.dcp_to_torch_save(path, tmp_path / "out.pt"),
        lambda: tools.torch_save_to_dcp(tmp_path / "in.pt", tmp_path / "out"),
    ]:
        with pytest.raises(sk.Error, match="own"):
            call()
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad/.metadata").write_bytes(pickle.dumps(state["own"]))
    with pytest.raises(sk.Error):
        dcp.FileSystemReader(tmp_path / "bad").read_metadata()
    assert not marker.exists()


@on_both
def test_a_dict_that_old_dcp_saved_as_one_value_loads(package, path):
    saved = {"w": counting(2), "config": {"net": {"depth": 2}, "data": {"size": 3}}}
    # Up to torch 2.3, DCP did not take apart a dict without tensors.
    whole = stock.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    stock.save(saved, checkpoint_id=path, planner=whole)
    for planner in None, Passive():
        state = {"w": torch.zeros(2), "config": {"net": {"depth": 0}, "data": {"size": 0}}}
        module(package).load(state, checkpoint_id=path, planner=planner)
        assert_same(state, saved)
