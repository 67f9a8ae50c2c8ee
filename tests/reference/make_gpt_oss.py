"""Write tiny random gpt-oss checkpoints under tests/fixtures, with references.

    python make_gpt_oss.py LLAMA_CPP

One has its experts in bfloat16. The other has them in MXFP4, and its reference is of the values
that transformers unpacks. The converter in the source tree LLAMA_CPP makes a GGUF file of that one.
The experts' weights are large, so that their activation is often clamped.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers as hf
from make_families import SHAPE
from make_gguf import LlamaCpp
from make_references import FIXTURES, LONG_TEXT, VOCAB_SIZE, record, write
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

CONFIG = {
    **SHAPE,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "sliding_window": 40,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1500.0,
        "factor": 8.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
        "original_max_position_embeddings": 256,
    },
}


def random_mxfp4(name: str, transposed: torch.Tensor) -> dict[str, torch.Tensor]:
    """Blocks and scales for a stack of experts."""
    experts, cols, rows = transposed.shape
    exponent = 127 - (3 if name.endswith("gate_up_proj") else 9)
    shape = (experts, rows, cols // 32)
    return {
        f"{name}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(exponent - 1, exponent + 2, shape, dtype=torch.uint8),
    }


def write_model(folder: Path, tokens: list[int], is_packed: bool) -> None:
    """Write one checkpoint and its reference."""
    model = hf.GptOssForCausalLM(hf.GptOssConfig(**CONFIG)).to(torch.bfloat16)
    stored: dict[str, torch.Tensor] = {}
    for name, values in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            packed = random_mxfp4(name, values)
            values.copy_(convert_moe_packed_tensors(*packed.values()))
            stored |= packed if is_packed else {name: values}
            continue
        if name.endswith("sinks"):
            values.uniform_(0, 5)
        elif name.endswith("bias"):
            values.uniform_(-1, 1)
        elif values.dim() == 1:
            values.uniform_(0.5, 1.5)
        stored[name] = values
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FIXTURES / "tiny-bf16" / name, folder)
    write(folder.name, record(str(folder), tokens))
    if is_packed:
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = {"quant_method": "mxfp4"}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def main() -> None:
    """Write all of them."""
    torch.manual_seed(0)
    tokens = torch.randint(VOCAB_SIZE, (LONG_TEXT,)).tolist()
    write_model(FIXTURES / "gpt-oss-bf16", tokens, is_packed=False)
    packed = FIXTURES / "gpt-oss-mxfp4"
    write_model(packed, tokens, is_packed=True)
    file = FIXTURES / "gguf" / f"{packed.name}.gguf"
    LlamaCpp(Path(sys.argv[1])).convert(packed, file, has_toy_tokenizer=True)


if __name__ == "__main__":
    main()
