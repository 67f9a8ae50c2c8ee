"""Write GGUF files with llama.cpp's own converter and quantiser, and references for them.

LLAMA_CPP is a source tree, built with shared libraries and the targets llama-quantize and
llama-gguf-split; install its gguf-py with pip. Without --published, this writes
tests/fixtures/gguf. Each family's tiny checkpoint is converted as it is, so its reference serves.
One wider model has every quantised type.

With --published FOLDER, it writes there two real models in Q4_K_M and Q8_0, and a tiny model with
each of several real vocabularies, for tests/api/gguf.rs to read. A reference has what transformers
computes from the dequantised values, and llama.cpp's ids for 1,000 strings.
"""

import argparse
import ctypes
import importlib
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import numpy
import torch
import transformers as hf
from huggingface_hub import snapshot_download
from make_families import SHAPE, randomise
from make_references import FIXTURES, HERE, PASSAGE, record, write

FAMILIES = [
    "f16",
    "qwen3",
    "gemma4-moe",
    "gemma4-small",
    "granite",
    "granite-moe",
    "ministral3",
    "smollm3",
]
MIXED_TYPES = {
    "0.attn_q": "q4_k",
    "0.attn_k": "q4_k",
    "0.attn_v": "q6_k",
    "0.attn_output": "q5_k",
    "0.ffn_gate": "iq4_xs",
    "0.ffn_up": "iq4_xs",
    "0.ffn_down": "q4_0",
    "1.attn_q": "q4_0",
    "1.attn_k": "q5_0",
    "1.attn_v": "q8_0",
    "1.attn_output": "q4_1",
    "1.ffn_gate": "q5_0",
    "1.ffn_up": "q5_1",
    "1.ffn_down": "iq4_nl",
}
PUBLISHED = ["HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-4.0-350m"]
VOCABULARIES = [
    "llama-bpe",
    "llama-spm",
    "phi-3",
    "qwen2",
    "qwen35",
    "gemma-4",
    "gpt-2",
    "starcoder",
]
PIECES = [
    *PASSAGE.split(),
    *[
        "I'm",
        "they'RE",
        "we'Ll",
        "don't",
        "3.14159",
        "1,000,000",
        "0x1F",
        "2026-01-31",
        "½",
        "٣٤٥",
        "naïve",
        "Ünïcödé",
        "straße",
    ],
    *[
        "привет",
        "γειά",
        "שלום",
        "مرحبا",
        "नमस्ते",
        "สวัสดี",
        "你好，世界。",
        "こんにちは",
        "안녕하세요",
        "🦀",
        "👩\u200d👩\u200d👧",
        "🇳🇴",
        "∑≠∞",
    ],
    *[
        "camelCaseName",
        "snake_case",
        "HTTPServer",
        "a/b/c.rs",
        "https://x.y/?q=1",
        "{}",
        "=>",
        "...",
        "!!!",
        "<b>",
        "\\n",
    ],
    "e\u0301",
]
GAPS = [" "] * 8 + ["", "", "  ", "    ", "\n", "\n\n", "\r\n", "\t", " \n ", "\u00a0", "\u3000"]


class LlamaCpp:
    """The tools of one source tree."""

    def __init__(self, tree: Path) -> None:
        """Makes its converter importable."""
        self.bin = tree / "build/bin"
        self.tree = tree
        sys.path.insert(0, str(tree))

    def convert(self, model: Path, file: Path, *, has_toy_tokenizer: bool) -> None:
        """The converter knows tokenizers by their hashes, so it is told the toy one's kind."""
        converter = importlib.import_module("convert_hf_to_gguf")
        base = importlib.import_module("conversion.base")
        write_file = base.ModelBase.write

        def write_with_toy_tokenizer(self: Any) -> None:
            self.get_vocab_base_pre = lambda _: "gpt-2"
            self.set_vocab = self._set_vocab_gpt2
            toy = hf.AutoTokenizer.from_pretrained(FIXTURES / "tiny-bf16")
            with mock.patch.object(hf.AutoTokenizer, "from_pretrained", return_value=toy):
                write_file(self)

        kind = "f16" if model.name.endswith("-f16") else "bf16"
        words = ["", str(model), "--outtype", kind, "--outfile", str(file)]
        writer = write_with_toy_tokenizer if has_toy_tokenizer else write_file
        with mock.patch("sys.argv", words), mock.patch.object(base.ModelBase, "write", writer):
            converter.main()

    def run(self, tool: str, *words: str | Path) -> None:
        """Run one of the built tools."""
        subprocess.run([self.bin / tool, *words], check=True, capture_output=True)

    def tokenize(self, file: Path, texts: list[str]) -> list[list[int]]:
        """The ids of each text, with special tokens recognised and no BOS."""

        class Parameters(ctypes.Structure):
            _fields_ = (("opaque", ctypes.c_char * 512),)

        library = ctypes.CDLL(str(self.bin / "libllama.so"))
        library.llama_model_default_params.restype = Parameters
        library.llama_model_load_from_file.restype = ctypes.c_void_p
        library.llama_model_get_vocab.restype = ctypes.c_void_p
        parameters = library.llama_model_default_params()
        model = ctypes.c_void_p(library.llama_model_load_from_file(bytes(file), parameters))
        vocabulary = ctypes.c_void_p(library.llama_model_get_vocab(model))
        ids = (ctypes.c_int32 * 4096)()
        encoded = [text.encode() for text in texts]
        return [
            ids[: library.llama_tokenize(vocabulary, text, len(text), ids, len(ids), 0, 1)]
            for text in encoded
        ]


def dequantise(file: Path, original: Path, folder: Path) -> None:
    """Save a Llama or a dense Granite with the values that its GGUF file spells."""
    reader = gguf.GGUFReader(file)
    values = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors}
    model = hf.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        layer = key.removeprefix("model.layers.").split(".")[0]
        if "shared_mlp.input_linear" in key:
            value = torch.cat([values[f"blk.{layer}.ffn_{part}.weight"] for part in ("gate", "up")])
        elif "shared_mlp.output_linear" in key:
            value = values[f"blk.{layer}.ffn_down.weight"]
        else:
            value = values[names.get_name(key, try_suffixes=(".weight",))]
        if "q_proj" in key or "k_proj" in key:
            heads = config.num_attention_heads if "q_proj" in key else config.num_key_value_heads
            value = value.reshape(heads, -1, 2, value.shape[-1]).transpose(1, 2)
        weight.data = value.reshape(weight.shape)
    model.save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(original).save_pretrained(folder)


def save_random(family: str, model: Any, folder: Path) -> None:
    """Save a model with the toy tokenizer."""
    randomise(family, model)
    model.to(torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FIXTURES / "tiny-bf16" / name, folder)


def write_fixtures(llama_cpp: LlamaCpp, scratch: Path) -> None:
    """One file for each family, and the mixed one in two parts."""
    folder = FIXTURES / "gguf"
    folder.mkdir(exist_ok=True)
    for family in FAMILIES:
        name = f"tiny-{family}"
        llama_cpp.convert(FIXTURES / name, folder / f"{name}.gguf", has_toy_tokenizer=True)

    # The format cannot describe these families' tiny checkpoints, so they get others.
    torch.manual_seed(0)
    tokens = json.loads((HERE / "tiny-bf16.json").read_text())["tokens"]
    narrow = {**SHAPE, "hidden_size": 64, "num_attention_heads": 2, "head_dim": 32}
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    partial = {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.75}
    hybrid = hf.AutoConfig.from_pretrained(FIXTURES / "tiny-granite-hybrid")
    hybrid.position_embedding_type = "rope"
    gemma = hf.AutoConfig.from_pretrained(FIXTURES / "tiny-gemma3").text_config.to_dict()
    gemma |= {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 64}
    for family, config in {
        "gemma3": hf.Gemma3TextConfig(**gemma),
        "qwen2": hf.Qwen2Config(**narrow),
        "granite-hybrid": hybrid,
        "qwen3-moe": hf.Qwen3MoeConfig(**narrow, **experts, norm_topk_prob=True),
        "phi3": hf.Phi3Config(**narrow, rope_parameters=partial, sliding_window=80, pad_token_id=0),
    }.items():
        save_random(family, hf.AutoModelForCausalLM.from_config(config), scratch / family)
        # The converter knows only the spelling that Granite's published configs have.
        config_file = scratch / family / "config.json"
        config_file.write_text(config_file.read_text().replace("full_attention", "attention"))
        llama_cpp.convert(scratch / family, folder / f"gguf-{family}.gguf", has_toy_tokenizer=True)
        write(f"gguf-{family}", record(str(scratch / family), tokens))

    shape = {"hidden_size": 256, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 64}
    rope = {
        "rope_type": "llama3",
        "rope_theta": 1e4,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    }
    config = hf.LlamaConfig(**{**SHAPE, **shape}, rope_parameters=rope, tie_word_embeddings=True)
    config.initializer_range = 0.06
    original, whole, mixed = scratch / "mixed", scratch / "whole.gguf", scratch / "mixed.gguf"
    save_random("llama", hf.LlamaForCausalLM(config), original)
    llama_cpp.convert(original, whole, has_toy_tokenizer=True)
    types = [w for name, kind in MIXED_TYPES.items() for w in ("--tensor-type", f"{name}={kind}")]
    llama_cpp.run("llama-quantize", *types, whole, mixed, "Q4_K_M")
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", "12", mixed, folder / "mixed")
    dequantise(mixed, original, scratch / "spelled")
    write("gguf-mixed", record(str(scratch / "spelled"), tokens))


def write_ids(llama_cpp: LlamaCpp, file: Path) -> None:
    """llama.cpp's ids for strings of many scripts, gaps and special tokens."""
    fields = gguf.GGUFReader(file).fields
    tokens, kinds = (fields[f"tokenizer.ggml.{k}"].contents() for k in ("tokens", "token_type"))
    special = [t for t, kind in zip(tokens, kinds, strict=True) if kind == gguf.TokenType.CONTROL]
    chance = random.Random(0)
    pieces = PIECES + special[:6]
    # Phi-3's markers take any white space after them, but in llama.cpp only ASCII's.
    gaps = [gap for gap in GAPS if gap.isascii() or "phi-3" not in file.name]
    texts = [
        "".join(chance.choice(gaps) + chance.choice(pieces) for _ in range(chance.randrange(1, 20)))
        + chance.choice(gaps)
        for _ in range(1000)
    ]
    cases = list(zip(texts, llama_cpp.tokenize(file, texts), strict=True))
    file.with_suffix(".ids.json").write_text(json.dumps(cases))


def write_vocabulary_model(vocabulary: Path, file: Path) -> None:
    """A model of one tiny layer of zeros, with another file's tokenizer."""
    fields = gguf.GGUFReader(vocabulary).fields
    is_phi3 = fields["general.architecture"].contents() == "phi3"
    writer = gguf.GGUFWriter(file, "phi3" if is_phi3 else "llama")
    writer.add_name(fields["general.name"].contents())
    for key, field in fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    writer.add_block_count(1)
    writer.add_context_length(4096)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(32)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    rows = {"attn_qkv": 96, "ffn_up": 64}
    if not is_phi3:
        rows = dict.fromkeys(["attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"], 32)
    rows |= {"attn_output": 32, "ffn_down": 32}
    shapes: dict[str, tuple[int, ...]] = {f"blk.0.{k}": (count, 32) for k, count in rows.items()}
    shapes |= dict.fromkeys(["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"], (32,))
    shapes["token_embd"] = (len(fields["tokenizer.ggml.tokens"].data), 32)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", numpy.zeros(shape, numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_published(llama_cpp: LlamaCpp, folder: Path, scratch: Path) -> None:
    """The real models and the real vocabularies."""
    folder.mkdir(exist_ok=True)
    for name in VOCABULARIES:
        file = folder / f"{name}.gguf"
        write_vocabulary_model(llama_cpp.tree / f"models/ggml-vocab-{name}.gguf", file)
        write_ids(llama_cpp, file)
    for model in PUBLISHED:
        patterns = ["*.json", "*.safetensors", "*.jinja"]
        original = Path(snapshot_download(model, allow_patterns=patterns))
        llama_cpp.convert(original, scratch / "whole.gguf", has_toy_tokenizer=False)
        tokens = hf.AutoTokenizer.from_pretrained(original).encode(PASSAGE * 5)[:600]
        for kind in ("Q4_K_M", "Q8_0"):
            file = folder / f"{model.split('/')[1]}-{kind}.gguf"
            llama_cpp.run("llama-quantize", scratch / "whole.gguf", file, kind)
            write_ids(llama_cpp, file)
            dequantise(file, original, scratch / file.stem)
            reference = record(str(scratch / file.stem), tokens)
            file.with_suffix(".json").write_text(json.dumps(reference))


def main() -> None:
    """Write the fixtures, or the files of published models."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, metavar="LLAMA_CPP")
    parser.add_argument("--published", type=Path, metavar="FOLDER")
    flags = parser.parse_args()
    llama_cpp = LlamaCpp(flags.llama_cpp)
    with tempfile.TemporaryDirectory() as scratch:
        if flags.published:
            write_published(llama_cpp, flags.published, Path(scratch))
        else:
            write_fixtures(llama_cpp, Path(scratch))


if __name__ == "__main__":
    main()
