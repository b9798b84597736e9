"""The reference workloads: the names and shapes of float32 tensors that are sharded by rows."""

import math

Shapes = dict[str, tuple[int, ...]]


def _gpt2(layers: int) -> Shapes:
    width = 768
    model: Shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    linear = {
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    norms = ["ln_f"]
    for layer in range(layers):
        norms += [f"h.{layer}.ln_1", f"h.{layer}.ln_2"]
        for name, shape in linear.items():
            model |= {f"h.{layer}.{name}.weight": shape, f"h.{layer}.{name}.bias": shape[1:]}
    return model | {f"{norm}.{part}": (width,) for norm in norms for part in ("weight", "bias")}


def dense() -> Shapes:
    """GPT-2 small with both AdamW moments: 444 tensors, 1.49 GB."""
    return _with_moments(_gpt2(12))


def lora() -> Shapes:
    """distilgpt2, frozen, with adapters of rank 8 on its attention and their moments: 0.33 GB."""
    frozen = _gpt2(6)
    adapters: Shapes = {}
    for name, shape in frozen.items():
        if ".attn." in name and name.endswith(".weight"):
            adapters |= {f"{name}.lora_A": (8, shape[0]), f"{name}.lora_B": (shape[1], 8)}
    return {f"model.{name}": shape for name, shape in frozen.items()} | _with_moments(adapters)


def _with_moments(model: Shapes) -> Shapes:
    parts = ("model", "exp_avg", "exp_avg_sq")
    return {f"{part}.{name}": shape for part in parts for name, shape in model.items()}


def many() -> Shapes:
    """12,288 tensors of 64 x 64: 0.20 GB."""
    return {f"experts.{i}.weight": (64, 64) for i in range(12288)}


def scaled(shapes: Shapes, factor: int) -> Shapes:
    """The same tensors with `factor` times the rows."""
    return {name: (shape[0] * factor, *shape[1:]) for name, shape in shapes.items()}


def size_of(shapes: Shapes) -> int:
    return sum(4 * math.prod(shape) for shape in shapes.values())


WORKLOADS = {"dense": dense, "many": many}
