"""Tiny random models of transformers' architectures, and inputs for them."""

import copy

import torch
import transformers
from torch.distributed.fsdp import fully_shard

VOCABULARY = 67
IMAGE_TOKEN = VOCABULARY - 1
LENGTH = 8

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_ENCODER = _TOKENS | _LAYERS | {"max_position_embeddings": 32}
_DECODER = _ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
# Neither 3 nor 4 ranks share 5 experts evenly, and the last of 4 holds none.
_LOCAL_EXPERTS = _DECODER | {"num_local_experts": 5, "num_experts_per_tok": 2}
_MIXTURE = _DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 6}
_EXPERTS = _MIXTURE | {"num_experts": 5}
_ROUTED = _MIXTURE | {
    "n_routed_experts": 12,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LATENT = {key: value for key, value in _ROUTED.items() if key != "head_dim"} | {
    "kv_lora_rank": 4,
    "q_lora_rank": 4,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
}
_BOTH_HALVES = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 20,
    "decoder_ffn_dim": 20,
    "decoder_start_token_id": 1,
} | _TOKENS
_T5 = _TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 20, "num_layers": 2, "num_heads": 2}
# Each image makes 4 tokens.
_VISION = _LAYERS | {"image_size": 8, "patch_size": 4}
_SIGLIP = _VISION | {"model_type": "siglip_vision_model", "vision_use_head": False}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 20,
    "out_hidden_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "temporal_patch_size": 1,
}
_QWEN3_VISION = _QWEN_VISION | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}


def _pair(text, vision, **more):
    return {"text_config": text, "vision_config": vision, "image_token_id": IMAGE_TOKEN} | more


# The config of each model type, by the X of the `AutoModelForX` class that builds it.
_FAMILIES = {
    "CausalLM": {
        "gpt2": _TOKENS | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32},
        "gpt_neox": _ENCODER,
        "opt": _ENCODER | {"ffn_dim": 20, "word_embed_proj_dim": 16},
        "bloom": _TOKENS | {"hidden_size": 16, "n_layer": 2, "n_head": 2},
        "falcon": _ENCODER,
        "llama": _DECODER,
        "mistral": _DECODER,
        "qwen2": _DECODER,
        "qwen3": _DECODER,
        "gemma2": _DECODER,
        "phi3": _DECODER,
        "olmo2": _DECODER,
        "mamba": _TOKENS | {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
        "mixtral": _LOCAL_EXPERTS,
        "phimoe": _LOCAL_EXPERTS,
        "granitemoe": _LOCAL_EXPERTS,
        "gpt_oss": _LOCAL_EXPERTS,
        "minimax_m2": _LOCAL_EXPERTS,
        "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 6},
        "qwen3_moe": _EXPERTS,
        "olmoe": _EXPERTS,
        "glm4_moe": _ROUTED,
        "deepseek_v3": _LATENT,
    },
    "MaskedLM": {
        "bert": _ENCODER,
        "roberta": _ENCODER,
        "distilbert": _TOKENS | {"dim": 16, "hidden_dim": 20, "n_layers": 2, "n_heads": 2},
        # These two publish the query, the key and the value as one tensor.
        "nomic_bert": _ENCODER,
        "jina_embeddings_v3": _ENCODER,
    },
    "Seq2SeqLM": {
        "t5": _T5,
        "bart": _BOTH_HALVES | {"max_position_embeddings": 32},
        "marian": _BOTH_HALVES | {"max_position_embeddings": 32, "decoder_vocab_size": VOCABULARY},
    },
    "ImageClassification": {
        "vit": _VISION,
        "swin": {"image_size": 8, "patch_size": 2, "embed_dim": 8, "window_size": 2}
        | {"depths": [1, 1], "num_heads": [2, 2]},
        "convnext": {"patch_size": 2, "num_stages": 2, "hidden_sizes": [8, 12], "depths": [1, 1]},
    },
    "ImageTextToText": {
        "llava": _pair(
            _DECODER | {"model_type": "llama"}, _VISION | {"model_type": "clip_vision_model"}
        ),
        "paligemma": _pair(
            _DECODER | {"model_type": "gemma"}, _SIGLIP, projection_dim=16, hidden_size=16
        ),
        "gemma3": _pair(_DECODER, _SIGLIP, mm_tokens_per_image=4),
        "qwen2_5_vl": _pair(_DECODER | _ROPE, _QWEN_VISION | {"window_size": 8}),
        "qwen3_vl": _pair(_DECODER | _ROPE, _QWEN3_VISION),
        "qwen3_vl_moe": _pair(_EXPERTS | _ROPE, _QWEN3_VISION),
    },
}
_FAMILY_OF = {name: family for family, configs in _FAMILIES.items() for name in configs}
NAMES = list(_FAMILY_OF)


def auto_class(name):
    return getattr(transformers, f"AutoModelFor{_FAMILY_OF[name]}")


def build(name, **changes):
    options = copy.deepcopy(_FAMILIES[_FAMILY_OF[name]][name]) | changes
    config = transformers.AutoConfig.for_model(name, **options)
    return auto_class(name).from_config(config, experts_implementation="eager")


def randomized(model, seed):
    """Randomizes the trained tensors, so that no two are equal, as fresh norms and biases are."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.normal_(std=0.2, generator=generator)
    return model


def tiny(name, seed, **changes):
    torch.manual_seed(seed)
    return randomized(build(name, **changes), seed)


def shard(model, mesh):
    """Shards a model with FSDP2. Each inner model is a unit too, unless weights are shared."""
    if not model.all_tied_weights_keys and not hasattr(model.config, "vision_config"):
        for module in reversed(list(model.modules())[1:]):
            if isinstance(module, transformers.PreTrainedModel):
                fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def inputs(name, count, seed=0):
    """A batch whose tensors all have `count` equal parts along the first dimension."""
    generator = torch.Generator().manual_seed(seed)
    family = _FAMILY_OF[name]
    tokens = torch.randint(3, IMAGE_TOKEN, (count, LENGTH), generator=generator)
    pixels = torch.randn(count, 3, 8, 8, generator=generator)
    if family == "ImageClassification":
        return {"pixel_values": pixels}
    if family == "Seq2SeqLM":
        return {"input_ids": tokens, "decoder_input_ids": tokens}
    if family != "ImageTextToText":
        return {"input_ids": tokens}
    tokens[:, 1:5] = IMAGE_TOKEN
    is_image = (tokens == IMAGE_TOKEN).int()
    if not name.startswith("qwen"):
        kinds = {} if name == "llava" else {"token_type_ids": is_image}
        return {"input_ids": tokens, "pixel_values": pixels, **kinds}
    return {
        "input_ids": tokens,
        "pixel_values": pixels.reshape(count * 16, 12),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * count),
        "mm_token_type_ids": is_image,
    }


def logits_of(model, name):
    with torch.no_grad():
        return model.eval()(**inputs(name, 2)).logits
