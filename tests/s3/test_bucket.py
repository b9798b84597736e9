"""What works on a disk works in a bucket of MinIO."""

import json
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import s3fs
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import assert_same, counting, mlp, run_program, train
from helpers import BIN, REPOSITORY, SHARDKEEP, TRAIN, mpirun, run, shardkeep
from ranks import Job
from setups import mesh
from states import MIB, small_tensors, state_of, version_at
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep as sk
from shardkeep import compat

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_the_store_conforms(folder, monkeypatch):
    monkeypatch.setenv("SHARDKEEP_TEST_URL", folder.url)
    run(BIN / "shardkeep_storage_tests", "--filenames-as-tags", "[#store_test]")
    assert folder.names()


def reshard(url):
    whole, rank = counting(3001, 2000), dist.get_rank()
    sk.save({"w": distribute_tensor(whole, mesh(2), [Shard(0)]), "own": sk.PerRank(rank)}, url)
    for mode in "auto", "direct", "exchange", "rank0":
        state = {"w": distribute_tensor(whole * 0, mesh(2), [Shard(1)]), "own": sk.PerRank(-1)}
        sk.load(state, url, mode=mode)
        assert_same(state["w"].full_tensor(), whole)
        assert state["own"].value == rank
    model = {"w": state["w"], "again": state["w"] + 1}
    sk.export(model, f"{url}-hf", max_file_size=MIB, assets={"config.json": "{}"})
    assert_same(sk.read(f"{url}-hf"), {"w": whole, "again": whole + 1})


def test_ranks_save_reshard_and_export(folder):
    (job := Job(2)).run(reshard, folder / "c")
    assert job.close() == 0
    assert_same(sk.read(folder / "c")["w"], counting(3001, 2000))
    assert not folder.uploads()


@pytest.mark.mpi
def test_the_trainer_in_cpp_resumes_on_other_ranks(folder):
    for ranks, steps, words in (2, 2, "starting"), (3, 4, "resumed"):
        assert words in mpirun(ranks, TRAIN, folder / "run", steps, REPOSITORY / "README.md").stderr
    assert "ok" in mpirun(2, SHARDKEEP, "verify", folder / "run").stdout


@pytest.mark.parametrize("size", [0, 8 * MIB - 4096, 8 * MIB - 64, 8 * MIB, 16 * MIB, 21 * MIB])
def test_files_end_anywhere_in_a_part(folder, size):
    state = {"w": counting(size // 4)}
    sk.save(state, folder / "c", memory=8 * MIB)
    assert_same(sk.read(folder / "c"), state)


def test_an_overwrite_is_asked_for_and_leaves_only_the_new_files(folder):
    sk.save(state_of(1, 9), folder / "c")
    with pytest.raises(sk.ExistsError):
        sk.save(state_of(2), folder / "c/")
    sk.save(state_of(3), folder / "x/../c//", overwrite=True)
    assert version_at(folder / "c") == 3
    assert len(folder.names()) == 2
    assert not folder.uploads()
    with pytest.raises(sk.NotFoundError):
        sk.read(folder / "cc")


@pytest.mark.parametrize("driver", ["own", "s3fs"])
@pytest.mark.parametrize("kind", ["save", "run", "export"])
def test_nothing_is_saved_under_an_object(server, folder, driver, kind):
    sk.export(state_of(1), folder / "m.pt")
    store = sk.S3Store() if driver == "own" else s3fs.S3FileSystem(endpoint_url=server.endpoint)
    file = sk.Location(folder / "m.pt", store)

    def add_to_run():
        with sk.Checkpointer(file, quiet=True, background=False) as run:
            run.save(state_of(2), 2)

    calls = {
        "save": lambda: sk.save(state_of(2), file / "a/c"),
        "run": add_to_run,
        "export": lambda: sk.export(state_of(2), file / "n.pt"),
    }
    with pytest.raises(sk.Error, match=r"m\.pt' is a file"):
        calls[kind]()
    assert (folder.names(), folder.uploads()) == (["m.pt"], [])


def test_the_top_of_a_bucket_is_a_folder(client):
    client.create_bucket(Bucket="whole.bucket")
    sk.save(state_of(1), "s3://whole.bucket")
    assert version_at("s3://whole.bucket/") == 1


@pytest.mark.parametrize("snapshot_memory", [None, 12 * MIB])
@pytest.mark.parametrize("scheme", ["s3", "memory"])
def test_a_deferred_save_may_write_out_of_order(folder, scheme, snapshot_memory):
    model = torch.nn.Linear(1500, 1500)
    state = {"a": counting(MIB), "model": model, "n": counting(MIB + 1)}
    model(counting(1500)).sum().backward()
    state["optim"] = torch.optim.AdamW(model.parameters())
    state["optim"].step()
    url = (folder / "c").replace("s3", scheme, 1)
    sk.async_save(state, url, deferred=True, snapshot_memory=snapshot_memory).result()
    assert_same(sk.read(url), sk.gather(state))


def test_a_checkpointer_saves_prunes_exports_and_falls_back(folder):
    with sk.Checkpointer(folder / "run", keep_last=2, export_every=4, quiet=True) as run:
        assert run.resume({"model": mlp(), "version": 0}).source == "fresh"
        for step in range(1, 6):
            run.save({"model": mlp(step)}, step, pinned=step == 1)
        run.wait()
        assert run.steps() == [1, 4, 5]
    assert_same(sk.read(folder / "run/export-000000004"), dict(mlp(4).state_dict()))
    shard = next(key for key in folder.names() if "000005-" in key and key.endswith(".shard"))
    folder.put(shard, b"?" + folder.get(shard)[1:])
    with pytest.warns(sk.CheckpointWarning, match="damaged"):
        assert sk.Checkpointer(folder / "run").resume({"model": mlp()}).step == 4
    assert "DAMAGED" in shardkeep("ls", folder / "run", status=1).stdout


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt", "hf", "dcp"])
def test_exports_arrive_whole(folder, tmp_path, name):
    options = {"format": name} if "." not in name else {}
    state = {"a": counting(17 * MIB if name == "m.pt" else 3 * MIB), "b": counting(2)}
    sk.export(state, folder / name, **options)
    with pytest.raises(sk.ExistsError):
        sk.export(state, folder / name, **options)
    if options:
        with pytest.raises(sk.UnsupportedError, match="cannot be overwritten safely"):
            sk.export({"b": counting(3)}, folder / name, overwrite=True, **options)
    else:
        state["b"] += 1
        sk.export(state, folder / name, overwrite=True)
    assert not folder.uploads()
    assert not [key for key in folder.names() if ".shardkeep" in key]
    folder.copy_to(tmp_path)
    got = {key: torch.zeros_like(value) for key, value in state.items()}
    if name == "dcp":
        dcp.load(got, checkpoint_id=tmp_path / name)
    elif name == "m.pt":
        got = torch.load(tmp_path / name)
    else:
        got = safetensors.torch.load_file(next(tmp_path.rglob("*.safetensors")))
    assert_same(got, state)


def test_every_command_takes_a_url(folder, tmp_path):
    with sk.Checkpointer(folder / "run", quiet=True) as run:
        for step in 1, 2, 3:
            run.save(state_of(step), step)
    assert "version" in shardkeep("inspect", folder / "run").stdout
    assert "ok" in shardkeep("verify", folder / "run").stdout
    shardkeep("convert", folder / "run", tmp_path / "local")
    folder.put("base/config.json", b'{"layers": 2}')
    shardkeep(
        "convert", tmp_path / "local", folder / "hf", "--to", "hf", "--assets", folder / "base"
    )
    assert json.loads(folder.get("hf/config.json"))["layers"] == 2
    shardkeep("convert", folder / "run", folder / "wide", "--world-size", 3)
    shardkeep("diff", folder / "wide", f"file://{tmp_path}/local")
    shardkeep("prune", folder / "run", "--keep-last", 1)
    assert [c["step"] for c in json.loads(shardkeep("ls", folder / "run", "--json").stdout)] == [3]
    assert "only in Python" in shardkeep("ls", "gs://bucket/run", status=2).stderr


def test_another_tool_may_copy_a_run_either_way(folder, tmp_path):
    with sk.Checkpointer(tmp_path / "run", quiet=True) as run:
        run.save(state_of(1, 9), 1)
    folder.copy_from(tmp_path / "run", "run")
    folder.put("run/")
    with sk.Checkpointer(folder / "run", quiet=True) as run:
        state = state_of(0, 9)
        assert run.resume(state).step == 1
        assert_same(state, state_of(1, 9))
        run.save(state_of(2, 9), 2)
    folder.client.delete_object(Bucket="checkpoints", Key=f"{folder.prefix}/run/")
    folder.copy_to(tmp_path / "back")
    assert version_at(tmp_path / "back/run") == 2


def test_listings_of_more_than_a_page(folder, proxy, through):
    state = small_tensors(1010)
    with sk.Checkpointer(folder / "run", max_file_size=1, quiet=True) as run:
        run.save(state, 1)
        run.save(state_of(2), 2)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(folder.put, [f"run/log-{i}" for i in range(1010)]))
    assert len(folder.names()) > 2020
    with sk.Checkpointer(through("run"), keep_last=1, quiet=True) as run:
        assert run.steps() == [1, 2]
        run.save(state_of(3), 3)
    assert len(folder.names()) == 1010 + 2
    assert version_at(folder / "run") == 3


def test_retention_clears_only_abandoned_uploads_of_its_own(folder):
    with sk.Checkpointer(folder / "run", keep_last=1, quiet=True) as run:
        run.save(state_of(1), 1).result()
        run.wait()
        dead, alive = "0" * 16, "1" * 16
        kept = ["notes.txt", f"step-000000008-{alive}/{alive}-00000-0.shard"]
        folder.put(f"run/step-000000008-{alive}/{alive}.pending")
        for name in f"step-000000007-{dead}/{dead}-00000-0.shard", *kept:
            folder.begin_upload(f"run/{name}")
        run.save(state_of(2), 2)
    assert sorted(key.partition("run/")[2] for key in folder.uploads()) == kept
    shardkeep("prune", folder / "run", "--keep-last", 1, "--unfinished")
    assert len(folder.uploads()) == 1


@pytest.mark.parametrize("kind", ["native", "torch", "dcp"])
def test_requests_do_not_grow_with_tensors(proxy, through, kind):
    counts = []
    for count in 300, 1200:
        proxy.seen.clear()
        state = small_tensors(count)
        if kind == "native":
            sk.save(state, through(str(count)))
        else:
            sk.export(state, through(str(count)), format=kind)
        wanted = {key: value * 0 for key, value in list(state.items())[::2]}
        sk.load(wanted, through(str(count)))
        assert_same(wanted, {key: state[key] for key in wanted})
        counts.append(len(proxy.seen))
    assert counts[1] <= counts[0] + 12


def test_reads_with_small_gaps_are_merged(proxy, through):
    state = {f"t{i:02}": counting(MIB // 8) + i for i in range(32)}
    sk.save(state, through("c"))
    proxy.seen.clear()
    assert_same(sk.read(through("c"), list(state)[::2]), dict(list(state.items())[::2]))
    assert proxy.seen.count("get") < 12


def test_memory_stays_within_the_budget(folder, tmp_path):
    source = """
        import re
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        sk.save({"w": torch.ones(1)}, sys.argv[1])
        state = {"w": torch.ones(100 << 20)}
        before = peak()
        sk.save(state, sys.argv[1], overwrite=True, memory=64 << 20)
        print(peak() - before)
        sk.load(state, sys.argv[1], memory=64 << 20)
        print(peak() - before)
    """
    assert max(map(int, run_program(tmp_path, source, folder / "c").stdout.split())) < 72 * MIB


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_makes_its_own_connections(folder):
    sk.save({"n": 1}, folder / "c")
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(sk.read(folder / "c")["n"] + 6), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 7


def test_code_for_dcp_may_give_a_url(folder):
    model = mlp()
    train(model, torch.optim.SGD(model.parameters()))
    compat.save({"model": model.state_dict()}, checkpoint_id=folder / "c")
    compat.load(got := {"model": mlp(1).state_dict()}, checkpoint_id=folder / "c")
    assert_same(got["model"], model.state_dict())


def test_a_file_with_a_slash_after_it_is_not_called_damaged(folder):
    sk.export(state_of(1), folder / "m.pt")
    assert "ends in a slash" in shardkeep("verify", folder / "m.pt/", status=2).stderr
