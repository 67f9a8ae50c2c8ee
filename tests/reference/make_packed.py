"""Write one tiny checkpoint in each server format, with the format's own library.

Each is probed with transformers on the weights that the same library reads back from it. The model
has dense layers and experts. AutoAWQ and AutoGPTQ no longer install beside a current transformers,
so install them with `pip install --no-deps autoawq==0.2.9 auto-gptq==0.7.1`; only their packing
code is imported.
"""

import importlib
import importlib.util
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers as hf
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from make_families import SHAPE, randomise
from make_references import FIXTURES, HERE, record, write
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

Tensors = dict[str, torch.Tensor]
# Takes a weight, and gives its module's tensors and the values that they spell.
Packer = Callable[[torch.Tensor], tuple[Tensors, torch.Tensor]]


def import_alone(name: str) -> Any:
    """Import a module without running its package's `__init__`."""
    package = importlib.util.find_spec(name.split(".")[0])
    assert package is not None
    sys.modules.setdefault(package.name, importlib.util.module_from_spec(package))
    return importlib.import_module(name)


def as_linear(weight: torch.Tensor) -> torch.nn.Linear:
    """A float16 linear with this weight."""
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight.data = weight.half()
    return linear


def scales_and_zeros(groups: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For [rows, groups, values]. A spare level at each end keeps rounding from overflowing."""
    least, most = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scales = ((most - least) / (2**bits - 3)).half().float()
    return scales, (-least / scales).round() + 1


def awq(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    """Four bits in groups of 64."""
    gemm = import_alone("awq.modules.linear.gemm")
    scales, zeros = scales_and_zeros(weight.unflatten(1, (-1, 64)), 4)
    layer = gemm.WQLinear_GEMM.from_linear(
        as_linear(weight), 4, 64, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    values = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 64)
    return layer.state_dict(), values.T


def gptq(weight: torch.Tensor, bits: int, is_scattered: bool) -> tuple[Tensors, torch.Tensor]:
    """Groups of 32, which an activation order may scatter."""
    rows, cols = weight.shape
    order = torch.randperm(cols) if is_scattered else torch.arange(cols)
    scales, zeros = scales_and_zeros(weight[:, order].unflatten(1, (-1, 32)), bits)
    module = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    layer = module.QuantLinear(bits, 32, cols, rows, bias=False)
    layer.pack(as_linear(weight), scales, zeros, (order.argsort() // 32).int())
    tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    return tensors, layer.float()(torch.eye(cols)).T


def compressed(weight: torch.Tensor, kind: str, settings: Any) -> tuple[Tensors, torch.Tensor]:
    """One of compressed-tensors' formats."""
    arguments = QuantizationArgs(**settings)
    rows, cols = weight.shape
    groups = weight.reshape(rows, -1, settings.get("group_size", cols))
    if settings["strategy"] == "tensor":
        groups = weight.reshape(1, -1)
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(kind)
    state = {"weight": weight, "weight_scale": scale.bfloat16(), "weight_zero_point": zero}
    tensors = compressor.compress(state, scheme)
    widened = {**tensors, "weight_scale": tensors["weight_scale"].float()}
    return tensors, compressor.decompress(widened, scheme)["weight"]


def fp8_blocks(
    weight: torch.Tensor, block: tuple[int, int], scale_format: str
) -> tuple[Tensors, torch.Tensor]:
    """FP8 with a scale for each block."""
    config = hf.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_format)
    operation = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors = {k[2:]: v for k, v in operation.convert({"m.weight": weight}).items()}
    scales = torch.kron(tensors["weight_scale_inv"].float(), torch.ones(block))
    return tensors, tensors["weight"].float() * scales


def compressed_format(kind: str, **settings: Any) -> tuple[Any, Packer]:
    """The config and the packer of one scheme of compressed-tensors."""
    group = {"targets": ["Linear"], "weights": QuantizationArgs(**settings).model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": kind, "config_groups": {"a": group}}
    return config, partial(compressed, kind=kind, settings=settings)


def formats() -> dict[str, tuple[Any, Packer]]:
    """Each checkpoint's `quantization_config`, and what packs its weights."""
    packed = partial(compressed_format, "pack-quantized")
    floats = partial(compressed_format, "float-quantized", num_bits=8, type="float")
    return {
        "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}, awq),
        "gptq": ({"quant_method": "gptq", "bits": 4}, partial(gptq, bits=4, is_scattered=False)),
        "gptq-3-scattered": (
            {"quant_method": "gptq", "bits": 3, "desc_act": True},
            partial(gptq, bits=3, is_scattered=True),
        ),
        "w4a16": packed(num_bits=4, strategy="group", group_size=32, symmetric=False),
        "w8a16": packed(num_bits=8, strategy="channel"),
        "w8a8": compressed_format("int-quantized", num_bits=8, strategy="channel"),
        "fp8-channel": floats(strategy="channel"),
        "fp8-tensor": floats(strategy="tensor"),
        "fp8-block": (
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            partial(fp8_blocks, block=(128, 128), scale_format="float"),
        ),
        "fp8-ue8m0": (
            {"quant_method": "fp8", "weight_block_size": [32, 64], "scale_fmt": "ue8m0"},
            partial(fp8_blocks, block=(32, 64), scale_format="ue8m0"),
        ),
    }


def write_original(folder: Path, width: int) -> None:
    """A Qwen3 with one dense layer and one with experts."""
    shape = {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "moe_intermediate_size": 64 if width == 64 else 2 * width,
        "head_dim": 32 if width == 64 else width,
    }
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "mlp_only_layers": [0]}
    config = hf.Qwen3MoeConfig(**{**SHAPE, **shape}, **experts, tie_word_embeddings=True)
    model = hf.Qwen3MoeForCausalLM(config)
    randomise("qwen3-moe", model)
    model.to(torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FIXTURES / "tiny-bf16" / name, folder)


def main() -> None:
    """Write the checkpoints that the arguments name, or all, and their references."""
    torch.manual_seed(0)
    tokens = json.loads((HERE / "tiny-qwen3-moe.json").read_text())["tokens"]
    for name, (settings, pack) in formats().items():
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            plain = Path(scratch)
            # Rows of two whole blocks need a wider model.
            write_original(plain, 128 if name == "fp8-block" else 64)
            original = {k: v.clone() for k, v in load_file(plain / "model.safetensors").items()}
            config = json.loads((plain / "config.json").read_text())
            stored, spelled = dict(original), {k: v.float() for k, v in original.items()}
            for key in [key for key in original if key.endswith("_proj.weight")]:
                tensors, values = pack(stored.pop(key).float())
                spelled[key] = values.float().contiguous()
                module = key.removesuffix("weight")
                stored |= {module + part: tensor.contiguous() for part, tensor in tensors.items()}
            folder = FIXTURES / f"packed-{name}"
            shutil.copytree(plain, folder, dirs_exist_ok=True)
            save_file(stored, folder / "model.safetensors", {"format": "pt"})
            text = json.dumps({**config, "quantization_config": settings}, indent=2)
            (folder / "config.json").write_text(text + "\n")
            save_file(spelled, plain / "model.safetensors", {"format": "pt"})
            write(folder.name, record(scratch, tokens, in_fp8=name.startswith("fp8")))


if __name__ == "__main__":
    main()
