"""Write tiny random Qwen3.5 checkpoints under tests/fixtures, in each format, with references.

    pip install 'mlx[cpu]' mlx-lm compressed-tensors
    python make_qwen35.py LLAMA_CPP

LLAMA_CPP is a source tree, whose converter writes the GGUF files. Every norm is random. Some heads
of the delta nets remember hundreds of tokens, so a state that is wrong anywhere shows later.

transformers leaves out the layer for multi-token prediction. It is built here from transformers'
decoder layer, and joined to the model as vLLM joins it.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from make_families import SHAPE
from make_gguf import LlamaCpp
from make_packed import Packer, formats
from make_quantised import dequantised
from make_references import FIXTURES, LONG_TEXT, TOP, VOCAB_SIZE, record, write
from mlx_lm import convert
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]

LINEAR, FULL = "linear_attention", "full_attention"
TEXT: dict[str, Any] = {
    **SHAPE,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, LINEAR, LINEAR, FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "initializer_range": 0.1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
EXPERTS: dict[str, Any] = {
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, FULL],
    "full_attention_interval": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
# Every quantised matrix is whole blocks of FP8.
WIDE: dict[str, Any] = {
    "hidden_size": 128,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "num_experts_per_tok": 1,
}
TOWER: dict[str, Any] = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "patch_size": 2,
    "num_position_embeddings": 4,
    "out_hidden_size": 16,
}
ANCHORS = [1, 2, 5, 15, 16, 17, 33, 47, 64, 90, 111, 140]
DRAFT_TOKENS = 4


class Predictor(torch.nn.Module):
    """The `mtp` tensors of a checkpoint."""

    def __init__(self, text: Any) -> None:
        """`text` is the text model."""
        super().__init__()
        config = text.config
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        layer = type(text.layers[0])(config, config.layer_types.index(FULL))
        self.layers = torch.nn.ModuleList([layer])
        self.norm, self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (
            type(text.norm)(config.hidden_size) for _ in range(3)
        )

    def forward(self, text: Any, hidden: torch.Tensor, following: list[int]) -> torch.Tensor:
        """The next hidden states, from each position's own and from the token after it."""
        embedded = self.pre_fc_norm_embedding(text.embed_tokens(torch.tensor([following])))
        joined = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], -1))
        positions = torch.arange(len(following))
        mask = torch.where(positions <= positions[:, None], 0.0, -torch.inf).to(joined.dtype)
        rope = text.rotary_emb(joined, positions[None, None])
        return self.norm(self.layers[0](joined, rope, attention_mask=mask[None, None]))


def randomise(module: torch.nn.Module) -> None:
    """Give every tensor values of its own, which bfloat16 holds."""
    for name, values in module.state_dict().items():
        if name.endswith("A_log"):
            values.copy_(torch.linspace(-7, 0, len(values))[torch.randperm(len(values))])
        elif name.endswith(("dt_bias", "conv1d.weight")):
            values.uniform_(-1, 1)
        elif values.dim() == 1:
            values.uniform_(-0.5, 0.5).add_(name.endswith("linear_attn.norm.weight"))
        else:
            values.normal_(0, 0.3 if name.endswith("gate.weight") else 0.1)
        values.copy_(values.bfloat16())


def save_model(folder: Path, changes: dict[str, Any]) -> Any:
    """Save a model beside a vision tower, as the published ones are."""
    text = {**TEXT, **changes}
    if "num_experts" in text:
        config = hf.Qwen3_5MoeConfig(text_config=text, vision_config=TOWER)
    else:
        config = hf.Qwen3_5Config(text_config=text, vision_config=TOWER)
    settings = {"experts_implementation": "eager", "attn_implementation": "eager"}
    model = hf.AutoModelForImageTextToText.from_config(config, **settings).eval()
    randomise(model)
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder)
    save_tensors(folder, {k: v.bfloat16() for k, v in model.state_dict().items()})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FIXTURES / "tiny-bf16" / name, folder)
    return model


def load_tensors(folder: Path) -> Tensors:
    """Copies, as the file may be written again."""
    return {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}


def save_tensors(folder: Path, tensors: Tensors) -> None:
    """Write a checkpoint of one file."""
    contiguous = {name: values.contiguous().clone() for name, values in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})


def change_config(folder: Path, outer: dict[str, Any], text: dict[str, Any]) -> None:
    """Set keys of the config, and of its text model's."""
    config = json.loads((folder / "config.json").read_text()) | outer
    config["text_config"] |= text
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def split_experts(tensors: Tensors) -> Tensors:
    """The published bfloat16 files stack the model's experts, but not the predictor's."""
    split = {}
    for name, values in tensors.items():
        module, found, projection = name.partition(".experts.")
        if not found:
            split[name] = values
            continue
        parts = projection.removesuffix("_proj").split("_")
        for expert, rows in enumerate(values):
            for part, own in zip(parts, rows.chunk(len(parts)), strict=True):
                split[f"{module}.experts.{expert}.{part}_proj.weight"] = own
    return split


@torch.no_grad()
def draft_logprobs(model: Any, predictor: Predictor, history: list[int], drafts: list[int]) -> Any:
    """The predictor's rows after `history`. It follows `drafts`, and adds to them greedily."""
    text = model.model.language_model
    hidden = text(torch.tensor([history[:-1]]), use_cache=False).last_hidden_state
    rows = []
    for index in range(DRAFT_TOKENS):
        latest = predictor(text, hidden, history[1:] + drafts[:index])[:, -1:]
        hidden = torch.cat([hidden, latest], 1)
        rows.append(model.lm_head(latest)[0, 0].float().log_softmax(-1))
        if index == len(drafts):
            drafts.append(int(rows[-1].argmax()))
    return rows


def add_predictor(folder: Path, model: Any, tokens: list[int]) -> None:
    """Add the `mtp` tensors to a checkpoint, and record their drafts."""
    predictor = Predictor(model.model.language_model).eval()
    randomise(predictor)
    own = {f"mtp.{name}": values.bfloat16() for name, values in predictor.state_dict().items()}
    save_tensors(folder, load_tensors(folder) | split_experts(own))
    change_config(folder, {}, {"mtp_num_hidden_layers": 1})
    drafts: dict[int, list[int]] = {anchor: [] for anchor in ANCHORS}
    exact, rounded = (
        [
            draft_logprobs(model.to(dtype), predictor.to(dtype), tokens[: anchor + 1], drafted)
            for anchor, drafted in drafts.items()
        ]
        for dtype in (torch.float32, torch.bfloat16)
    )
    probes = []
    for anchor, exact_rows, rounded_rows in zip(ANCHORS, exact, rounded, strict=True):
        rows = []
        for exact_row, rounded_row in zip(exact_rows, rounded_rows, strict=True):
            values, ids = exact_row.topk(TOP)
            rows.append(
                {
                    "ids": ids.tolist(),
                    "float32": [round(value, 5) for value in values.tolist()],
                    "bfloat16": [round(value, 5) for value in rounded_row[ids].tolist()],
                    "margin": round(float(values[0] - values[1]), 5),
                }
            )
        probes.append({"length": anchor + 1, "drafts": drafts[anchor], "rows": rows})
    reference = {"target": folder.name, "tokens": tokens[: ANCHORS[-1] + 1], "probes": probes}
    write(f"mtp-{folder.name}", reference)


def write_packed(name: str, settings: Any, pack: Packer, tokens: list[int]) -> None:
    """As in the published files, routers and the delta nets' gates keep their bits."""
    folder = FIXTURES / f"qwen35-{name}"
    save_model(folder, EXPERTS | WIDE)
    stored = split_experts(load_tensors(folder))
    spelled = {key: values.float() for key, values in stored.items()}
    endings = ("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")
    for key in [key for key in stored if key.endswith(endings)]:
        tensors, spelled[key] = pack(stored.pop(key).float())
        stored |= {key.removesuffix("weight") + part: values for part, values in tensors.items()}
    save_tensors(folder, {key: values.float() for key, values in spelled.items()})
    write(folder.name, record(str(folder), tokens, in_fp8=name == "fp8"))
    save_tensors(folder, stored)
    change_config(folder, {"quantization_config": settings}, {})


def write_mlx(original: Path, tokens: list[int]) -> None:
    """mlx-lm also turns the convolutions over, and adds the 1 to the norms' gains."""
    folder = FIXTURES / "qwen35-mlx"
    shutil.rmtree(folder, ignore_errors=True)
    convert(str(original), str(folder), quantize=True, q_bits=4, q_group_size=32)
    for unused in ("README.md", ".gitattributes"):
        (folder / unused).unlink(missing_ok=True)
    spelled = {}
    for name, array in dequantised(folder).items():
        values = torch.tensor(array.tolist())
        if name.endswith("conv1d.weight"):
            values = values.transpose(1, 2)
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            values -= 1
        spelled[name.removeprefix("language_model.")] = values
    with tempfile.TemporaryDirectory() as plain:
        shutil.copytree(original, plain, dirs_exist_ok=True)
        save_tensors(Path(plain), spelled)
        write(folder.name, record(plain, tokens))


def main() -> None:
    """Write all of them."""
    torch.manual_seed(0)
    tokens = torch.randint(VOCAB_SIZE, (LONG_TEXT,)).tolist()
    llama_cpp = LlamaCpp(Path(sys.argv[1]))
    for name, changes in {"qwen35-dense": {}, "qwen35-moe": EXPERTS}.items():
        folder = FIXTURES / name
        model = save_model(folder, changes)
        write(name, record(str(folder), tokens))
        add_predictor(folder, model, tokens)
        llama_cpp.convert(folder, FIXTURES / "gguf" / f"{name}.gguf", has_toy_tokenizer=True)
    write_mlx(FIXTURES / "qwen35-moe", tokens)
    for name, kind in {"fp8": "fp8-block", "w4a16": "w4a16"}.items():
        write_packed(name, *formats()[kind], tokens)


if __name__ == "__main__":
    main()
