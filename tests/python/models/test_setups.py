"""Whatever parallelism saves a model, any other goes on from there as if nothing had happened."""

import functools
import statistics

import pytest
import torch
import torch.distributed as dist
from checks import assert_same, run_program
from hub import weights_of
from ranks import HERE, on_ranks
from setups import SETUPS, distilgpt2, llama, mesh, plain, shard
from torch.distributed.tensor import DTensor

import shardkeep as sk

STEPS = 2
ROUNDING = 2e-6


def leg(make, setup, number, folder, parts=None):
    """Resumes from the leg before, trains, and saves while it takes one step more."""
    trainer = SETUPS[setup](make(seed=number))
    with sk.Checkpointer(folder, deferred=True, keep_last=1) as run:
        resumed = run.resume(trainer.state, parts=parts)
        assert resumed.step == number * STEPS
        assert parts or not (resumed.report.unexpected or resumed.report.cast)
        losses = [trainer.step(resumed.step + i) for i in range(STEPS)]
        run.save(trainer.state, resumed.step + STEPS)
        return [*losses, trainer.step(resumed.step + STEPS)]


def mean(by_rank):
    return [
        statistics.mean(x for x in step if x is not None) for step in zip(*by_rank, strict=True)
    ]


@functools.cache
def uninterrupted(make, legs):
    trainer = plain(make(seed=0))
    return [trainer.step(number) for number in range(legs * STEPS + 1)]


def check_relay(make, legs, folder, rounding=ROUNDING):
    wanted = uninterrupted(make, len(legs))
    for number, (job, setup) in enumerate(legs):
        losses = mean(job.run(leg, make, setup, number, folder))
        assert losses == pytest.approx(wanted[number * STEPS :][: STEPS + 1], rel=rounding), setup


@pytest.mark.parametrize(
    ("first", "size", "second"),
    [
        ("ddp", 3, "fsdp1"),
        ("fsdp1", 2, "fsdp2_tensor_parallel"),
        ("fsdp1_original", 3, "zero"),
        ("fsdp2", 3, "tensor_parallel"),
        ("hsdp", 3, "pipeline"),
        ("tensor_parallel", 3, "fsdp1_original"),
        ("fsdp2_tensor_parallel", 3, "recomputed"),
        ("fsdp1_tensor_parallel", 3, "fsdp2"),
        ("pipeline", 2, "hsdp"),
        ("zero", 3, "fsdp2"),
        ("compiled", 3, "fsdp2"),
        ("recomputed", 2, "compiled"),
    ],
)
def test_training_goes_on_under_another_setup_and_back(jobs, path, first, size, second):
    check_relay(llama, [(jobs(4), first), (jobs(size), second), (jobs(4), first)], path)
    saved = sk.read(path)
    names = list(llama(0).state_dict())
    assert sorted(saved["model"]) == sorted(saved["optim"]["state"]) == sorted(names)
    assert {fields["step"].item() for fields in saved["optim"]["state"].values()} == {3 * STEPS}


def test_the_losses_would_tell_a_lost_optimizer(jobs, path):
    jobs(4).run(leg, llama, "fsdp2", 0, path)
    losses = mean(jobs(3).run(leg, llama, "ddp", 1, path, ["model", "scheduler"]))
    wanted = uninterrupted(llama, 3)
    assert losses[0] == pytest.approx(wanted[STEPS], rel=ROUNDING)
    assert losses[1] != pytest.approx(wanted[STEPS + 1], rel=100 * ROUNDING)


@pytest.mark.mpi
def test_under_mpirun(jobs, path):
    job = jobs(4, "mpirun")
    check_relay(llama, [(job, "fsdp2"), (jobs(3), "ddp"), (job, "fsdp2")], path)
    assert job.close() == 0


@pytest.fixture
def hub():
    weights_of("distilbert/distilgpt2")


@pytest.mark.usefixtures("hub")
def test_a_published_model_with_tied_weights(jobs, path):
    check_relay(distilgpt2, [(jobs(4), "fsdp2"), (jobs(3), "fsdp1_original")], path, 1e-4)
    head = sk.read(path, ["model.lm_head.weight", "model.transformer.wte.weight"])["model"]
    assert head["lm_head.weight"] is head["transformer.wte.weight"]


@pytest.mark.usefixtures("hub")
def test_the_example_resumes(tmp_path, path):
    example = str(HERE.parents[1] / "examples/fine_tune.py")
    source = f"import runpy; runpy.run_path({example!r}, run_name='__main__')"
    text = HERE.parents[1] / "README.md"
    assert "step    1" in run_program(tmp_path, source, path, 1, text, ranks=2).stdout
    again = run_program(tmp_path, source, path, 2, text, ranks=1)
    assert "resumed at step 1" in again.stderr
    assert [line[:9] for line in again.stdout.splitlines()] == ["step    2"]


@pytest.mark.parametrize("setup", ["fsdp1", "fsdp1_original", "fsdp2"])
@on_ranks(3)
def test_a_load_after_a_forward_pass_takes_effect(path, setup):
    tokens = torch.arange(8)[None]
    sk.save({"model": llama(1), "optim": {}}, path)
    trainer = SETUPS[setup](llama(2))
    with torch.no_grad():
        trainer.model(tokens)
        sk.save(trainer.state, path / "own")
        sk.load({"model": trainer.model}, path)
        torch.testing.assert_close(trainer.model(tokens).logits, llama(1)(tokens).logits)
    assert_same(sk.read(path / "own")["model"], dict(llama(2).state_dict()))


@pytest.mark.parametrize("setup", ["fsdp1", "fsdp1_original"])
@on_ranks(2)
def test_a_module_from_within_fsdp1_is_refused(path, setup):
    wrapper = SETUPS[setup](llama(0)).model
    for module in wrapper.module, wrapper.lm_head:
        with pytest.raises(sk.ArgumentError, match="Pass that wrapper"):
            sk.save({"model": module}, path)
    sk.save({"layer": wrapper.model.layers[0]}, path)
    assert_same(sk.read(path)["layer"], dict(llama(0).model.layers[0].state_dict()))


@pytest.mark.parametrize("source", ["load", "scatter"])
@on_ranks(3)
def test_a_sharded_model_on_the_meta_device_trains_on(path, source):
    whole = plain(llama(0))
    whole.model.tie_weights()
    whole.step(0)
    with torch.device("meta"):
        model = llama(1)
    trainer = SETUPS["fsdp2"](model)
    sk.save(whole.state, path)
    fill, origin = (sk.load, path) if source == "load" else (sk.scatter, sk.gather(whole.state))
    with pytest.warns(sk.CheckpointWarning, match="inv_freq"):
        report = fill(trainer.state, origin)
    assert report.unfilled == [
        f"model.model.rotary_emb.{n}" for n in ("inv_freq", "original_inv_freq")
    ]
    model.model.rotary_emb = whole.model.model.rotary_emb
    for number in (1, 2):
        loss = torch.tensor(trainer.step(number))
        dist.all_reduce(loss)
        assert loss.item() / 3 == pytest.approx(whole.step(number), rel=ROUNDING)


@on_ranks(2)
def test_one_setup_is_resharded_into_another_with_no_disk():
    source, target = SETUPS["tensor_parallel"](llama(0)), SETUPS["fsdp1"](llama(1))
    source.step(0)
    sk.reshard(target.state, source.state)
    got, wanted = sk.gather(target.state), sk.gather(source.state)
    assert (got is None) == (dist.get_rank() > 0)
    if got is not None:
        assert_same(got, wanted)


@on_ranks(3)
def test_an_optimizer_is_rebuilt_in_shards(path):
    trainer = plain(llama(0))
    trainer.step(0)
    sk.save({"optim": sk.OptimizerState(trainer.model, trainer.optimizer)}, path)
    model = shard(llama(1), mesh(3))
    optimizer = torch.optim.AdamW(model.parameters())
    sk.load({"optim": sk.OptimizerState(model, optimizer)}, path)
    for ours, theirs in zip(model.parameters(), trainer.model.parameters(), strict=True):
        moment = optimizer.state[ours]["exp_avg"]
        assert isinstance(moment, DTensor)
        assert_same(moment.full_tensor(), trainer.optimizer.state[theirs]["exp_avg"])
    sk.save({"optim": sk.OptimizerState(model, optimizer)}, path, overwrite=True)
    with pytest.raises(sk.MismatchError, match="OptimizerState"):
        sk.load({"optim": {}}, path)
