"""peft's adapters go out as peft's own folders, and come back from them."""

import peft
import pytest
import torch
import torch.distributed as dist
from architectures import logits_of, randomized, tiny
from fingerprints import differences, fingerprint
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep as sk

pytestmark = pytest.mark.quick

CONFIGS = {
    "lora": lambda: peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
    "dora": lambda: peft.LoraConfig(r=2, use_dora=True),
    "with a head": lambda: peft.LoraConfig(r=2, modules_to_save=["lm_head"]),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
}


def adapted(kind, seed):
    return randomized(peft.get_peft_model(tiny("llama", 0), CONFIGS[kind]()), seed)


def sharded(kind, seed):
    return fully_shard(adapted(kind, seed), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def export_sharded(kind, folder):
    sk.export(sharded(kind, 1), folder)


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_export_is_what_save_pretrained_writes(jobs, tmp_path, kind):
    jobs(3).run(export_sharded, kind, tmp_path / "ours")
    wanted = adapted(kind, 1)
    model = peft.PeftModel.from_pretrained(tiny("llama", 0), tmp_path / "ours")
    assert torch.equal(logits_of(model, "llama"), logits_of(wanted, "llama"))
    wanted.save_pretrained(tmp_path / "theirs")
    ours, theirs = (
        fingerprint(load_file(tmp_path / who / "adapter_model.safetensors"))
        for who in ("ours", "theirs")
    )
    assert not differences(ours, theirs)


def load_sharded(kind, folder):
    sk.load(model := sharded(kind, 2), folder)
    got, wanted = (fingerprint(m.state_dict(), sharding=False) for m in (model, adapted(kind, 1)))
    assert not differences(got, wanted)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_published_adapter_loads_into_the_sharded_model(jobs, tmp_path, kind):
    adapted(kind, 1).save_pretrained(tmp_path)
    jobs(3).run(load_sharded, kind, tmp_path)


def test_a_checkpoint_of_a_peft_model_is_converted_only_with_the_model(tmp_path):
    sk.save({"model": (model := adapted("lora", 1))}, tmp_path / "saved")
    with pytest.raises(sk.ArgumentError, match="peft model"):
        sk.convert(tmp_path / "saved", tmp_path / "out", format="hf")
    sk.convert(tmp_path / "saved", tmp_path / "out", format="hf", assets=model)
    loaded = peft.PeftModel.from_pretrained(tiny("llama", 0), tmp_path / "out")
    assert torch.equal(logits_of(loaded, "llama"), logits_of(model, "llama"))


def test_a_trained_weight_that_the_adapter_lacks_is_refused(tmp_path):
    model = adapted("lora", 1)
    model.get_base_model().model.norm.weight.requires_grad_()
    with pytest.raises(sk.UnsupportedError, match=r"norm\.weight' is trained"):
        sk.export(model, tmp_path / "out")
