"""Exports that from_pretrained opens."""

import json

import pytest
import torch
import torch.distributed as dist
import transformers
from checks import assert_same, counting, files_up_to, mlp
from helpers import shardkeep
from hub import weights_of
from ranks import on_ranks
from safetensors import safe_open
from setups import SETUPS, llama, mesh
from torch.distributed.fsdp import fully_shard

import shardkeep as sk

TOKENS = torch.arange(8)[None]
CONFIG = {"config.json": "{}"}


def opened(path, kind=transformers.AutoModelForCausalLM):
    model, findings = kind.from_pretrained(path, output_loading_info=True)
    assert not any(findings.values()), findings
    return model


def logits_of(model):
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(TOKENS, **extra).logits


def names_in(path):
    return sorted(entry.name for entry in path.iterdir())


@pytest.mark.parametrize("setup", ["fsdp2_tensor_parallel", "fsdp1", "compiled"])
@on_ranks(4)
def test_a_live_model_brings_its_config(path, setup):
    report = sk.export(SETUPS[setup](llama(0)).state, path, max_file_size=60_000)
    assert report.bytes_written > 0
    if dist.get_rank() == 0:
        model = opened(path)
        assert model.config.architectures == ["LlamaForCausalLM"]
        assert_same(logits_of(model), logits_of(llama(0)))
        index = json.loads((path / "model.safetensors.index.json").read_text())
        assert index["metadata"]["total_size"] == sum(p.nbytes for p in model.parameters())
        assert all(file.stat().st_size < 62_000 for file in path.iterdir())


def test_a_cast_reaches_the_config(path):
    sk.export(llama(0), path, dtype=torch.bfloat16)
    assert_same(opened(path).state_dict(), llama(0).bfloat16().state_dict())


def test_an_averaged_model_is_written_as_the_model_within(path):
    averaged = torch.optim.swa_utils.AveragedModel(llama(0))
    averaged.update_parameters(llama(1))
    sk.export(averaged, path)
    assert_same(logits_of(opened(path)), logits_of(llama(1)))


def test_an_export_that_would_load_as_random_weights_is_refused(path):
    model = llama(0)
    model.model.norm = torch.nn.Sequential(model.model.norm)
    with pytest.raises(sk.ArgumentError, match=r"random values to 'model\.norm\.weight'"):
        sk.export(model, path)
    assert not path.exists()


@pytest.mark.parametrize("config_ties", [True, False])
def test_tied_weights_are_stored_once_if_the_config_ties_them(path, config_ties):
    model = llama(0)
    model.lm_head.weight = model.model.embed_tokens.weight
    model.config.tie_word_embeddings = config_ties
    sk.export({"model": model}, path)
    with safe_open(path / "model.safetensors", "pt") as file:
        assert ("lm_head.weight" in file.offset_keys()) != config_ties
    assert_same(logits_of(opened(path)), logits_of(model))
    assert_same(sk.read(path), dict(model.state_dict()))


def weights():
    return {"0.weight": counting(2, 2), "0.bias": counting(2)}


def optimizer():
    return {"state": {0: {"exp_avg": counting(2, 2)}}, "param_groups": [{"lr": 1}]}


@pytest.mark.parametrize(
    "state",
    [
        weights(),
        {"0": {"weight": counting(2, 2), "bias": counting(2)}, "take": ""},
        {"student": weights(), "adam": optimizer(), "rng": {"cpu": torch.get_rng_state()}, "n": 1},
        {"app": {"model": weights(), "optim": optimizer()}},
        {"model": {"0": {"weight": counting(2, 2), "bias": counting(2)}}, "losses": counting(9)},
    ],
)
@pytest.mark.filterwarnings("ignore:safetensors holds only tensors")
def test_the_obvious_model_is_taken(path, state):
    sk.export(state, path, assets=CONFIG, prefix=state.get("take"))
    assert_same(sk.read(path), weights())


@pytest.mark.parametrize("other", ["ema", "lm_head.weight"])
def test_a_choice_of_models_is_listed(path, tmp_path, other):
    sk.save({"model": weights(), other: weights() if other == "ema" else counting(2)}, path)
    error = shardkeep("convert", path, tmp_path / "out", "--to", "hf", status=2).stderr
    assert "'model'" in error
    assert "'' for all" in error
    assert other != "ema" or "'ema'" in error
    warning = shardkeep("convert", path, tmp_path / "out", "--to", "hf", "--prefix", "model").stderr
    assert "no config.json" in warning


def test_assets_come_from_folders_objects_and_mappings(path, tmp_path):
    (base := tmp_path / "base").mkdir()
    for name in "vocab.txt", "notes.md", "pytorch_model.bin", "model.safetensors.index.json":
        (base / name).write_text("old")
    sk.export(weights(), path, assets=[base, llama(0).config, {"notes.md": "new"}])
    assert names_in(path) == ["config.json", "model.safetensors", "notes.md", "vocab.txt"]
    assert (path / "notes.md").read_text() == "new"
    shardkeep(
        "convert", path, again := tmp_path / "again", "--to", "hf", "--assets", base / "notes.md"
    )
    assert names_in(again) == names_in(path)
    assert (again / "notes.md").read_text() == "old"


def test_a_checkpointer_keeps_assets_and_exports_chosen_saves(path, tmp_path):
    model = llama(0)
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
    rules = {"dtype": torch.float64}
    with sk.Checkpointer(
        path, keep_last=1, assets=model, export_every=2, export_rules=rules
    ) as run:
        for step in range(1, 6):
            torch.nn.init.constant_(model.model.norm.weight, step)
            run.save(state, step, exported=step == 3)
    exports = sorted(path.glob("export-*"))
    assert [export.name for export in exports] == [f"export-00000000{step}" for step in (2, 3, 4)]
    assert [opened(export).model.norm.weight[0].item() for export in exports] == [2, 3, 4]
    assert opened(exports[0]).dtype == torch.float64
    assert not sk.Checkpointer(path).resume(state).report.unexpected
    shardkeep("convert", path, tmp_path / "out", "--to", "hf")
    assert_same(logits_of(opened(tmp_path / "out")), logits_of(model))


@pytest.mark.parametrize("background", [True, False])
@on_ranks(2)
def test_a_failed_export_is_raised_and_costs_no_checkpoint(path, background):
    rules = {"format": "torch", "dtype": "float64"}
    run = sk.Checkpointer(path, background=background, export_rules=rules)
    state = {"w": counting(100_000)}
    with (
        files_up_to(500_000),
        pytest.raises(sk.StorageError, match="step 1 is saved, but its export"),
    ):
        run.save(state, 1, exported=True).result()
    run.save(state, 2, exported=True).result()
    assert run.steps() == [1, 2]
    run.close()
    assert [name for name in names_in(path) if "step" not in name] == [
        "export-000000002.pt",
        "latest",
    ]


def test_bad_export_rules_are_refused_at_the_start(path):
    with pytest.raises(sk.ArgumentError, match="float16"):
        sk.Checkpointer(path, export_rules={"dtype": torch.int8})
    with pytest.raises(sk.ArgumentError, match="no option 'typo'"):
        sk.Checkpointer(path, export_rules={"typo": 1})
    with pytest.raises(sk.ArgumentError, match="save_pretrained"):
        sk.Checkpointer(path, assets=mlp())


PUBLISHED = {
    "openai-community/gpt2": transformers.AutoModelForCausalLM,
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
}


def load_and_save(name, folder, path):
    with torch.device("meta"):
        model = PUBLISHED[name].from_config(transformers.AutoConfig.from_pretrained(folder))
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh(3))
    fully_shard(model, mesh=mesh(3))
    sk.load(model, folder)
    sk.save({"model": model, "step": 0}, path)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_comes_back_with_the_same_logits(jobs, path, tmp_path, name):
    folder = weights_of(name).parent
    original = PUBLISHED[name].from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    jobs(3).run(load_and_save, name, folder, path)
    out = tmp_path / "out"
    shardkeep("convert", path, out, "--to", "hf", "--assets", folder, "--max-file-size", "200MB")
    assert_same(logits_of(opened(out, PUBLISHED[name])), logits_of(original))
    assert transformers.AutoTokenizer.from_pretrained(out)("a b") == tokenizer("a b")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("head", "inner"),
    [("ForCausalLM", ""), ("ForCausalLM", "model.safetensors"), ("ForSequenceClassification", "")],
)
def test_a_run_starts_from_a_published_model(path, tmp_path, head, inner, tied):
    config = llama(0).config
    config.tie_word_embeddings = tied
    published, model = (getattr(transformers, f"Llama{head}")(config) for _ in range(2))
    published.save_pretrained(tmp_path / "hub")
    sk.Checkpointer(path).resume({"model": model}, initial=tmp_path / "hub" / inner)
    assert_same(model.state_dict(), published.state_dict())


def test_a_state_may_have_a_published_models_top_level_names(path, tmp_path):
    llama(0).save_pretrained(tmp_path / "hub")
    model = llama(1)
    state = {"model": dict(model.model.state_dict()), "lm_head": model.lm_head}
    sk.Checkpointer(path).resume(state, initial=tmp_path / "hub")
    assert_same(model.state_dict(), llama(0).state_dict())
