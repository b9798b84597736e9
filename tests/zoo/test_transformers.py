"""Tiny random models of transformers' architectures: resuming, and the names that it publishes."""

from functools import partial

import architectures
import pytest
import torch
import torch.distributed as dist
from architectures import NAMES, auto_class, logits_of, tiny
from differential import MATCHED, check_alone, check_on_ranks
from fingerprints import differences, fingerprint
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from training import BATCH, Training, cases, seed_everything

import shardkeep as sk

QUICK = ["gpt2", "mixtral", "qwen3_moe", "nomic_bert", "t5", "llava", "qwen3_vl_moe"]
every_architecture = pytest.mark.parametrize("name", cases(NAMES, QUICK))


class Transformer(Training):
    def __init__(self, name, seed, mesh=None):
        self.name = name
        # Dropout would make a step depend on the number of ranks.
        self.model = tiny(name, seed).eval()
        if mesh is not None:
            architectures.shard(self.model, mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), eps=1e-4)
        self.state = {"model": self.model, "optim": self.optimizer}

    def step(self, number):
        seed_everything(number)
        batch = architectures.inputs(self.name, BATCH, number)
        self.inputs = {k: self.share(v) for k, v in batch.items()}
        self.update()

    def loss(self):
        return (self.model(**self.inputs).logits - 1).square().mean()


@every_architecture
def test_in_one_process(jobs, count, tmp_path, name):
    outcome = check_alone(jobs, count, "transformers", partial(Transformer, name), tmp_path)
    assert outcome.kind == MATCHED, outcome.reason


@every_architecture
def test_under_fsdp2(jobs, count, tmp_path, name):
    outcome = check_on_ranks(jobs, count, "transformers", partial(Transformer, name), tmp_path)
    assert outcome.kind.startswith(MATCHED), outcome.reason


def sharded(name, seed):
    return architectures.shard(tiny(name, seed), init_device_mesh("cpu", (dist.get_world_size(),)))


def export_sharded(name, folder):
    sk.export(sharded(name, 0), folder)


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@every_architecture
def test_an_export_is_what_save_pretrained_writes(jobs, count, tmp_path, name):
    jobs(4).run(export_sharded, name, tmp_path / "ours")
    wanted = tiny(name, 0)
    model, report = auto_class(name).from_pretrained(
        tmp_path / "ours", output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values()), report
    assert torch.equal(logits_of(model, name), logits_of(wanted, name))
    wanted.save_pretrained(tmp_path / "theirs")
    ours, theirs = (tensors_in(tmp_path / who) for who in ("ours", "theirs"))
    # save_pretrained trusts the loader to compute these again.
    for key in wanted._keys_to_ignore_on_save or ():
        del ours[key]
    assert not differences(fingerprint(ours), fingerprint(theirs))
    count("transformers, exports from 4 ranks", MATCHED)


def load_sharded(name, folder, mode):
    report = sk.load(model := sharded(name, 1), folder, mode=mode)
    assert (report.missing, report.unexpected) == ([], [])
    got, wanted = (fingerprint(m.state_dict(), sharding=False) for m in (model, tiny(name, 0)))
    assert not differences(got, wanted)


@every_architecture
def test_a_published_folder_loads_into_the_sharded_model(jobs, count, tmp_path, name):
    tiny(name, 0).save_pretrained(tmp_path)
    jobs(3).run(load_sharded, name, tmp_path, "auto")
    jobs(4).run(load_sharded, name, tmp_path, "direct")
    count("transformers, save_pretrained into 3 and 4 ranks", MATCHED)
