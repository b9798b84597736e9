"""Reads the folders that DeepSpeed itself writes on the CPU.

The weights are compared with those of DeepSpeed's converter, and the moments with those that the
live engine reports. Only the ranks import DeepSpeed.
"""

import contextlib
import os
import random
import shutil
import zipfile
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from checks import assert_same, mlp
from helpers import flip, shardkeep
from ranks import Job
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep as sk

FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4}}
BF16 = {"bf16": {"enabled": True}}
# Each run's ZeRO settings, and the rest of its configuration.
RUNS = {
    "1": ({"stage": 1}, {}),
    "2": ({"stage": 2}, {}),
    "3": ({"stage": 3}, {}),
    "1-bf16": ({"stage": 1}, BF16),
    "2-bf16": ({"stage": 2}, BF16),
    "3-bf16": ({"stage": 3}, BF16),
    "2-fp16": ({"stage": 2}, FP16),
    "1-fp32-gradients": ({"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "2-aligned": ({"stage": 2, "parameter_alignment": True}, BF16),
    "2-round-robin": ({"stage": 2, "round_robin_gradients": True}, {}),
    "2-elastic": ({"stage": 2, "elastic_checkpoint": True}, {}),
    "3-sub-groups": ({"stage": 3, "sub_group_size": 9}, {}),
    "0": ({"stage": 0}, {}),
}
MOMENTS = ("exp_avg", "exp_avg_sq")
OPTIM_1 = "zero_pp_rank_1_mp_rank_00_optim_states.pt"


class Net(nn.Module):
    """Has a tied, a frozen and a one-element parameter, buffers, and sizes that need padding."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(7, 5)
        self.cube = nn.Parameter(torch.randn(5, 5, 3))
        self.gain = nn.Parameter(torch.randn(1))
        self.middle = nn.Linear(5, 5)
        self.norm = nn.LayerNorm(5)
        self.head = nn.Linear(5, 7)
        self.head.weight = self.embed.weight
        self.middle.bias.requires_grad_(False)
        self.register_buffer("shift", torch.randn(5))
        self.register_buffer("count", torch.tensor(seed + 3))

    def forward(self, tokens):
        hidden = self.embed(tokens) @ self.cube.sum(-1) * self.gain
        hidden = self.norm(self.middle(hidden) + self.shift.to(hidden.dtype))
        return nn.functional.cross_entropy(self.head(hidden).float(), tokens.flip(0))


def training(model, lr=0.05):
    """An optimizer of three groups, the last of which has too few elements for every rank."""
    named = dict(model.named_parameters())
    gain = named.pop("gain")
    groups = [
        {"params": [p for p in named.values() if p.ndim > 1]},
        {"params": [p for p in named.values() if p.ndim == 1], "weight_decay": 0.0},
        {"params": [gain], "lr": lr / 5, "betas": (0.5, 0.6)},
    ]
    optimizer = torch.optim.AdamW(groups, lr=lr)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def batch(step):
    return (torch.arange(6) * (step + 1)) % 7


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # DeepSpeed would spend a minute compiling a faster all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed asks for float16 instructions, without which torch is only slower.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.utils.logger.setLevel("ERROR")
    deepspeed.init_distributed("gloo")
    return deepspeed


def engine_of(model, zero, settings=(), **arguments):
    config = {"train_micro_batch_size_per_gpu": 6, "gradient_clipping": 0.0}
    config |= {"zero_optimization": zero, **dict(settings)}
    return import_deepspeed().initialize(model=model, config=config, **arguments)[0]


def converted(folder):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return get_fp32_state_dict_from_zero_checkpoint(str(folder))


def train_and_save(folder, name):
    """Saves steps 1 and 2 in `folder`, and beside it what a reader of step 2 should find."""
    optimizer, scheduler = training(model := Net())
    engine = engine_of(model, *RUNS[name], optimizer=optimizer, lr_scheduler=scheduler)
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    def step(number):
        engine.backward(loss := engine(batch(number)))
        engine.step()
        return loss.item()

    for number in range(2):
        step(number)
        engine.save_checkpoint(folder, client_state={"epoch": 4, "model": "net"})
    if hasattr(engine.optimizer, "_relink_hp_params_optimizer_state"):
        # Without this call, ZeRO 1 and 2 report the moments of their first group only.
        engine.optimizer._relink_hp_params_optimizer_state()
    known = {"weights": {}, "moments": {}}
    for key, parameter in model.named_parameters():
        if parameter.requires_grad and name != "0":
            known["weights"][key] = safe_get_full_fp32_param(parameter).clone()
            known["moments"][key] = {
                field: safe_get_full_optimizer_state(parameter, field).clone() for field in MOMENTS
            }
    known["losses"] = [step(number) for number in range(2, 6)]
    if dist.get_rank() == 0:
        if name not in ("0", "1-fp32-gradients"):  # The converter refuses these two.
            known["converted"] = converted(folder)
        torch.save(known, folder.with_suffix(".known"))
    engine.destroy()


@pytest.fixture(scope="module")
def job():
    """Gives the job of a size, which starts when it is first used."""
    made = {size: Job(size) for size in (1, 2, 3)}
    yield made.__getitem__
    assert [one.close() for one in made.values()] == [0, 0, 0]


@pytest.fixture(scope="module")
def saved(job, tmp_path_factory):
    """Gives the folder of one of RUNS, and what is known of that run."""
    root = tmp_path_factory.mktemp("deepspeed")

    def run(name, ranks=2):
        if not (folder := root / f"{name}-on-{ranks}").exists():
            job(ranks).run(train_and_save, folder, name)
        return folder, torch.load(folder.with_suffix(".known"))

    return run


@pytest.fixture
def copied(saved, tmp_path):
    """Gives a copy of a run's newest tag folder, which the test may damage."""
    return lambda name: shutil.copytree(saved(name)[0], tmp_path / "run") / "global_step2"


def check_tree(tree, known):
    assert list(tree["model"]) == list(Net().state_dict())
    for key, weight in (known["weights"] | known.get("converted", {})).items():
        # The converter widens the buffers, which Shardkeep reads as they were saved.
        own = tree["model"][key].float() if key == "shift" else tree["model"][key]
        assert_same(own, weight, key)
    assert tree["model"]["head.weight"] is tree["model"]["embed.weight"]
    frozen = tree["model"]["middle.bias"]
    assert_same(frozen, Net().middle.bias.to(frozen.dtype))
    steps = {key: own | {"step": torch.tensor(2.0)} for key, own in known["moments"].items()}
    assert_same(tree["optim"]["state"], steps)


def go_on(state):
    """The losses of the steps that follow the save."""
    losses = []
    for number in range(2, 6):
        state["optim"].zero_grad()
        (loss := state["model"](batch(number))).backward()
        state["optim"].step()
        state["scheduler"].step()
        losses.append(loss.item())
    return losses


def fresh_state(sharded=False):
    model = Net(seed=1)
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer, scheduler = training(model, lr=7.0)
    return {"model": model, "optim": optimizer, "scheduler": scheduler}


@pytest.mark.quick
def test_zero_3_gives_the_converters_weights_and_goes_on_under_torch(saved):
    folder, known = saved("3")
    check_tree(sk.read(folder), known)
    sk.load(state := fresh_state(), folder / "global_step2", rename={"lr_scheduler": "scheduler"})
    assert go_on(state) == pytest.approx(known["losses"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [(name, 2) for name in RUNS if name not in ("0", "3")]
    + [(name, ranks) for name in ("2", "3-sub-groups") for ranks in (1, 3)],
)
def test_weights_and_moments_equal_deepspeeds(saved, name, ranks):
    folder, known = saved(name, ranks)
    if name == "2-round-robin":
        # The live engine reports these moments in the wrong order. The same steps without the
        # setting give the same moments.
        known["moments"] = saved("2")[1]["moments"]
    check_tree(sk.read(folder / "global_step2"), known)
    assert sk.verify(folder).damage == []


def test_settings_counters_and_client_state_are_read(saved):
    tree = sk.read(saved("3-sub-groups")[0])
    groups = tree["optim"]["param_groups"]
    assert [group["params"] for group in groups] == [
        ["cube", "embed.weight", "middle.weight"],
        ["norm.weight", "norm.bias", "head.bias"],
        ["gain"],
    ]
    assert [group["lr"] for group in groups] == pytest.approx([0.0405, 0.0405, 0.0081])
    assert (groups[1]["weight_decay"], groups[2]["betas"]) == (0.0, (0.5, 0.6))
    assert (tree["global_steps"], tree["epoch"], tree["client_model"]) == (2, 4, "net")
    assert tree["lr_scheduler"]["last_epoch"] == 2
    assert tree["ds_config"]["zero_optimization"] == RUNS["3-sub-groups"][0]
    assert sk.read(saved("2-fp16")[0])["loss_scaler"]["cur_scale"] == 16


def resume_sharded(folder, root):
    state = fresh_state(sharded=True)
    with sk.Checkpointer(root, quiet=True) as checkpointer:
        result = checkpointer.resume(state, from_run=folder)
    return result.step, result.epoch, go_on(state)


@pytest.mark.parametrize("name", ["0", "1", "2-round-robin", "3-sub-groups"])
def test_a_run_of_two_ranks_resumes_under_fsdp_on_three(job, saved, tmp_path, name):
    folder, known = saved(name)
    for step, epoch, losses in job(3).run(resume_sharded, folder, tmp_path / "new"):
        assert (step, epoch) == (2, 4)
        assert losses == pytest.approx(known["losses"], rel=1e-4)


def test_a_run_goes_on_in_its_own_folder_from_what_latest_names(copied):
    root = copied("2").parent
    (root / "latest").write_text("global_step1")
    with sk.Checkpointer(root, quiet=True) as checkpointer:
        state = fresh_state()
        assert checkpointer.resume(state).step == 1
        checkpointer.save(state, 3)
    assert sk.Checkpointer(root, quiet=True).resume(fresh_state()).step == 3
    assert (root / "latest").read_text() == "global_step1"


def test_a_save_that_was_cut_off_before_latest_is_passed_over(copied):
    tag = copied("2")
    (tag / OPTIM_1).unlink()
    (tag.parent / "latest").write_text("global_step1")
    assert sk.read(tag.parent)["global_steps"] == 1


def test_the_command_inspects_and_converts(saved, tmp_path):
    folder, known = saved("3-bf16")
    assert "32 tensors" in shardkeep("inspect", folder / "global_step2").stdout
    shardkeep("convert", folder, tmp_path / "native")
    check_tree(sk.read(tmp_path / "native"), known)
    sk.convert(folder, tmp_path / "all.pt")
    assert_same(torch.load(tmp_path / "all.pt")["optim"], sk.read(folder)["optim"])
    sk.convert(folder, tmp_path / "weights.safetensors", prefix="model")
    weights = safetensors.torch.load_file(tmp_path / "weights.safetensors")
    assert_same(weights["cube"], known["converted"]["cube"])


def test_nothing_is_written_over_a_tag_folder(copied):
    tag = copied("1")
    before = sorted(tag.iterdir())
    with pytest.raises(sk.ExistsError, match="model_states"):
        sk.save({"w": torch.ones(2)}, tag)
    with pytest.raises(sk.Error, match="another trainer's checkpoint"):
        sk.export({"w": torch.ones(2)}, tag, overwrite=True)
    assert sorted(tag.iterdir()) == before


@pytest.mark.parametrize("name", ["2", "3"])
def test_each_missing_file_is_named(copied, name):
    tag = copied(name)
    for file in sorted(tag.iterdir()):
        aside = file.rename(tag.parent / "aside")
        for path in tag, tag.parent:
            with pytest.raises(sk.CorruptError, match=file.name):
                sk.read(path)
        aside.rename(file)


@pytest.mark.parametrize(
    ("name", "other", "ranks", "file", "evidence"),
    [
        ("2", "2", 2, f"global_step1/{OPTIM_1}", "another step"),
        ("3", "3", 2, f"global_step1/{OPTIM_1}", "another step"),
        ("3", "3", 2, f"global_step1/{OPTIM_1.replace('optim', 'model')}", "another step"),
        ("2", "2", 3, f"global_step2/{OPTIM_1}", "another number of ranks"),
        ("2", "2", 3, f"global_step2/{OPTIM_1.replace('_1_', '_2_')}", "a file of rank 2"),
        ("2", "2", 3, "global_step2/mp_rank_00_model_states.pt", "another number of ranks"),
        ("2", "3", 2, f"global_step2/{OPTIM_1}", "another stage"),
        ("2", "2-bf16", 2, f"global_step2/bf16_{OPTIM_1}", "it has both"),
        ("3", "2", 2, "global_step2/mp_rank_00_model_states.pt", "it has both"),
        ("3", "3-sub-groups", 2, f"global_step2/{OPTIM_1}", "number of parameter groups"),
    ],
)
def test_a_file_of_another_save_is_an_error(saved, copied, name, other, ranks, file, evidence):
    shutil.copy(saved(other, ranks)[0] / file, tag := copied(name))
    with pytest.raises(sk.CorruptError, match=f"not from one save: .*{evidence}"):
        sk.read(tag)


def test_a_damaged_moment_is_found(copied):
    tag = copied("3")
    moment = sk.read(tag)["optim"]["state"]["cube"]["exp_avg"].flatten()[-4:]
    flip(tag / OPTIM_1, (tag / OPTIM_1).read_bytes().index(moment.numpy().tobytes()))
    assert OPTIM_1 in sk.verify(tag).damage[0]


@pytest.mark.parametrize("name", ["2-aligned", "3-sub-groups"])
def test_garbled_pickles_give_errors_and_no_crash(copied, name):
    tag, generator, refused = copied(name), random.Random(0), 0
    for file in sorted(tag.iterdir()):
        intact = file.read_bytes()
        with zipfile.ZipFile(file) as archive:
            members = {member: archive.read(member) for member in archive.namelist()}
        key = next(member for member in members if member.endswith("data.pkl"))
        # A small integer follows the opcode K, so most of these changes still parse.
        places = [i + 1 for i, byte in enumerate(members[key]) if byte in b"Kh"]
        for _ in range(150):
            garbled = bytearray(members[key])
            garbled[generator.choice(places)] = generator.choice([0, 1, 2, 3, 9, 40, 255])
            with zipfile.ZipFile(file, "w") as archive:
                for member, data in (members | {key: garbled}).items():
                    archive.writestr(member, data)
            try:
                refused += bool(sk.verify(tag).damage)
            except (sk.CorruptError, sk.UnsupportedError):
                refused += 1
        file.write_bytes(intact)
    assert refused > 100


def save_other_layout(folder, layout):
    deepspeed = import_deepspeed()
    model, arguments = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), {}
    if layout == "pipeline":
        model = deepspeed.PipelineModule(list(model), num_stages=2, loss_fn=nn.MSELoss())
    elif layout == "experts":
        from deepspeed.moe.layer import MoE

        model.append(MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2))
    elif layout == "tensor":
        alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
        arguments["mpu"] = SimpleNamespace(
            get_model_parallel_rank=dist.get_rank,
            get_model_parallel_world_size=lambda: 2,
            get_model_parallel_group=lambda: dist.group.WORLD,
            get_data_parallel_rank=lambda: 0,
            get_data_parallel_world_size=lambda: 1,
            get_data_parallel_group=lambda: alone,
        )
    optimizer = torch.optim.AdamW(model.parameters())
    engine_of(model, {"stage": 0}, optimizer=optimizer, **arguments).save_checkpoint(folder)
    # DeepSpeed keeps the last engine's process groups in a global.
    deepspeed.utils.groups.mpu = None


@pytest.mark.parametrize("layout", ["experts", "tensor", "pipeline"])
def test_a_model_that_is_split_between_ranks_is_refused(job, tmp_path, layout):
    job(2).run(save_other_layout, tmp_path, layout)
    reason = f"DeepSpeed saved it with .*{layout}"
    with pytest.raises(sk.UnsupportedError, match=reason):
        sk.Checkpointer(tmp_path).resume({"model": nn.Linear(4, 4)})
    # Rank 0's files alone must not pass for the whole model.
    for file in tmp_path.glob("global_step0/*"):
        if file.name != "mp_rank_00_model_states.pt":
            file.unlink()
    with pytest.raises(sk.UnsupportedError, match=reason):
        sk.read(tmp_path / "global_step0")


def save_universal(folder, target):
    import_deepspeed()
    from deepspeed.checkpoint import ds_to_universal

    arguments = ["--input_folder", str(folder), "--output_folder", str(target)]
    with mock.patch("sys.argv", ["", *arguments, "--num_extract_workers=1"]):
        ds_to_universal.main(ds_to_universal.parse_arguments())


def test_a_universal_checkpoint_is_refused(job, saved, tmp_path):
    job(1).run(save_universal, saved("2")[0] / "global_step2", tmp_path / "universal")
    with pytest.raises(sk.UnsupportedError, match="universal checkpoint"):
        sk.read(tmp_path / "universal")


def save_with_muon(folder):
    settings = {"optimizer": {"type": "Muon", "params": {"lr": 0.1, "torch_adam": True}}}
    engine = engine_of(model := mlp(), {"stage": 1}, settings, model_parameters=model.parameters())
    engine.backward(engine(torch.ones(6, 5)).sum())
    engine.step()
    engine.save_checkpoint(folder)
    return model.state_dict()["0.weight"].tolist()


def test_muons_momentum_is_not_taken_for_a_partition(job, tmp_path):
    weight, _ = job(2).run(save_with_muon, tmp_path)
    tree = sk.read(tmp_path)
    assert tree["model"]["0.weight"].tolist() == weight
    assert isinstance(tree["optim"]["state"]["0.weight"]["momentum_buffer"], sk.Opaque)
    assert tree["optim"]["state"]["0.bias"]["exp_avg"].shape == (6,)


def llama(seed):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 9, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=7, num_attention_heads=2, **sizes))


def run_trainer(folder):
    """Saves a run with ZeRO 2, which has 16-bit weights beside the tag folder, and one with 3."""
    import_deepspeed()
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": batch(i), "labels": batch(i)} for i in range(8)]
    for stage in 2, 3:
        config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": stage}}
        arguments = TrainingArguments(
            folder / str(stage),
            deepspeed=config | FP16,
            fp16=True,
            per_device_train_batch_size=1,
            max_steps=2,
            save_steps=1,
            optim="adamw_torch",
            disable_tqdm=True,
        )
        Trainer(llama(0), arguments, train_dataset=data).train()
        torch.save(converted(folder / f"{stage}/checkpoint-2"), folder / f"{stage}.known")


@pytest.fixture(scope="module")
def trainer_runs(tmp_path_factory):
    # Accelerate's state is global, so the Trainer gets a job of its own. The job has one rank,
    # because with DeepSpeed on the CPU every rank takes itself for the only one.
    with contextlib.closing(Job(1)) as own:
        own.run(run_trainer, folder := tmp_path_factory.mktemp("trainer"))
    return folder


@pytest.mark.parametrize("stage", [2, 3])
def test_a_trainers_run_resumes_from_the_master_weights(trainer_runs, tmp_path, stage):
    root, known = trainer_runs / str(stage), torch.load(trainer_runs / f"{stage}.known")
    optimizer = torch.optim.AdamW((model := llama(1)).parameters(), weight_decay=0.0)
    state = {"model": model, "optim": optimizer}
    assert sk.Checkpointer(tmp_path, quiet=True).resume(state, from_run=root).step == 2
    assert_same(model.state_dict(), known)
    tree = sk.read(root / "checkpoint-2")
    for key, parameter in model.named_parameters():
        assert_same(optimizer.state[parameter], tree["optimizer"]["state"][key])
    assert tree["deepspeed"]["global_steps"] == tree["trainer_state"]["global_step"] == 2
    sk.load(alone := llama(2), root / "checkpoint-2")
    assert_same(alone.state_dict(), known)


def test_a_trainers_own_weights_outlive_its_tag_folder(trainer_runs, tmp_path):
    folder = shutil.copytree(trainer_runs / "2/checkpoint-2", tmp_path / "checkpoint-2")
    (missing := next(folder.glob("global_step2/*_optim_states.pt"))).unlink()
    sk.load(model := llama(1).half(), folder)
    assert_same(model.state_dict(), safetensors.torch.load_file(folder / "model.safetensors"))
    with pytest.raises(sk.CorruptError, match=missing.name):
        sk.Checkpointer(tmp_path).resume({"model": model})


def test_an_adapter_keeps_its_weights_and_gets_the_optimizer(trainer_runs, tmp_path):
    folder = shutil.copytree(trainer_runs / "2/checkpoint-2", tmp_path / "checkpoint-2")
    whole = sk.read(folder)
    weights = (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    tree = sk.read(folder)
    assert_same(tree["lm_head.weight"], safetensors.torch.load_file(weights)["lm_head.weight"])
    assert_same(tree["optimizer"], whole["optimizer"])
