"""Convert checkpoints with mlx-lm, and record what transformers computes on their dequantised weights.

Without arguments this writes the tiny fixtures. With a folder, it converts the default model into
it, for the test that `ACTORLM_TEST_MLX_MODEL` enables.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from huggingface_hub import snapshot_download
from make_references import FIXTURES, HERE, HUB_MODEL, record, write
from mlx_lm import convert

Predicate = Callable[[str, Any], bool | dict[str, int]]


def mixed(path: str, _: Any) -> bool | dict[str, int]:
    """Overrides of every kind: more bits, other groups, and layers that stay in bf16."""
    if path.endswith(("layers.0.self_attn.k_proj", "layers.1.self_attn.o_proj")):
        return False
    if path.endswith(("v_proj", "mlp.gate", "up_proj")):
        return {"bits": 8, "group_size": 64}
    return True


def odd_widths(path: str, _: Any) -> bool | dict[str, int]:
    """The widths that do not fill a byte evenly, and the narrowest."""
    widths = {"q_proj": 3, "k_proj": 2, "o_proj": 5, "down_proj": 6, "gate_proj": 3, "gate": 8}
    return {"bits": widths.get(path.rsplit(".")[-1], 4), "group_size": 32}


def add_older_keys(path: Path) -> None:
    """mlx-lm reads the spellings that published configs have, not those that transformers now writes."""
    config = json.loads(path.read_text())
    text = config.get("text_config", config)
    if "num_local_experts" in text:
        text |= {
            "num_experts": text["num_local_experts"],
            "rope_theta": text["rope_parameters"]["rope_theta"],
        }
    for layer in text.pop("per_layer_config", {}).values():
        text["global_head_dim"] = layer["head_dim"]
        text["num_global_key_value_heads"] = layer.get("num_key_value_heads")
    config.setdefault("vocab_size", text["vocab_size"])
    path.write_text(json.dumps(config))


def dequantised(folder: Path) -> dict[str, mx.array]:
    """The tensors in float32, under the names and in the shapes that transformers has."""
    stored: dict[str, mx.array] = {}
    for file in folder.glob("*.safetensors"):
        stored |= mx.load(str(file))
    settings = json.loads((folder / "config.json").read_text())["quantization"]
    tensors = {}
    for name, tensor in stored.items():
        module = name.removesuffix(".weight")
        if tensor.dtype == mx.uint32:
            own = settings.get(module, settings)
            scales, biases = (
                stored[f"{module}.{kind}"].astype(mx.float32) for kind in ("scales", "biases")
            )
            tensor = mx.dequantize(tensor, scales, biases, own["group_size"], own["bits"])
        if not name.endswith((".scales", ".biases")):
            tensors[name.replace("language_model.model.", "model.language_model.")] = tensor.astype(
                mx.float32
            )
    for name in list(tensors):
        if ".switch_mlp." in name:
            for expert, tensor in enumerate(tensors.pop(name)):
                tensors[name.replace("switch_mlp", f"experts.{expert}")] = tensor
        elif name.endswith(".switch_glu.gate_proj.weight"):
            module = name.removesuffix(".switch_glu.gate_proj.weight")
            gate, up, down = (
                tensors.pop(f"{module}.switch_glu.{part}_proj.weight")
                for part in ("gate", "up", "down")
            )
            tensors[f"{module}.gate_up_proj"] = mx.concatenate([gate, up], axis=1)
            tensors[f"{module}.down_proj"] = down
    return tensors


def make(
    source: Path, target: Path, like: str, group_size: int, predicate: Predicate | None
) -> dict[str, Any]:
    """Convert `source` to 4 bits, and probe it with the tokens of the reference `like`."""
    shutil.rmtree(target, ignore_errors=True)
    with tempfile.TemporaryDirectory() as plain:
        shutil.copytree(source, plain, dirs_exist_ok=True)
        add_older_keys(Path(plain) / "config.json")
        convert(
            plain,
            str(target),
            quantize=True,
            q_bits=4,
            q_group_size=group_size,
            quant_predicate=predicate,
        )
        for unused in ("README.md", ".gitattributes"):
            (target / unused).unlink(missing_ok=True)
        shutil.copy(source / "config.json", plain)
        mx.save_safetensors(f"{plain}/model.safetensors", dequantised(target), {"format": "pt"})
        return record(plain, json.loads((HERE / f"{like}.json").read_text())["tokens"])


def main() -> None:
    """Convert the default model if a folder is given, else the tiny checkpoints."""
    if len(sys.argv) > 1:
        source = Path(snapshot_download(HUB_MODEL, allow_patterns=["*.json", "*.safetensors"]))
        write("smollm2-135m-mlx", make(source, Path(sys.argv[1]), "smollm2-135m", 64, None))
        return
    for name, like, predicate in [
        ("mlx-qwen3-moe", "tiny-qwen3-moe", mixed),
        ("mlx-gemma4-moe", "tiny-gemma4-moe", None),
        ("mlx-odd-widths", "tiny-qwen3-moe", odd_widths),
    ]:
        write(name, make(FIXTURES / like, FIXTURES / name, like, 32, predicate))


if __name__ == "__main__":
    main()
