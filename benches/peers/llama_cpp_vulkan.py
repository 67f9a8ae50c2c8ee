"""Measure llama.cpp and actorlm in turns on one GPU through Vulkan, on a Llama shape.

DRIVER is llama_cpp_steps.c, built against a llama.cpp that has its Vulkan back end. Its matrix
cores are switched off, and ACTORLM_NO_MATRIX_CORES=1 does the same for actorlm. Both programs get
random weights in the same GGUF type. This needs the gguf package, and prints a line of JSON for
each number of sessions.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import gguf
import numpy
from llama_cpp_side_by_side import lines_of

# Rows repeat after this many, so that few need to be quantised.
DISTINCT_ROWS = 64


def write_model(shape: Path, kind: gguf.GGMLQuantizationType, file: Path) -> None:
    """Write random weights of this shape, with no tokenizer."""
    config = json.loads((shape / "config.json").read_text())
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    kv = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(mlp)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    layer = {"attn_q": (hidden, hidden), "attn_k": (kv, hidden), "attn_v": (kv, hidden)}
    layer |= {"attn_output": (hidden, hidden), "ffn_down": (hidden, mlp)}
    layer |= {"ffn_gate": (mlp, hidden), "ffn_up": (mlp, hidden)}
    tables = ["token_embd"] if config["tie_word_embeddings"] else ["token_embd", "output"]
    matrices = dict.fromkeys(tables, (config["vocab_size"], hidden))
    norms = ["output_norm"]
    for index in range(config["num_hidden_layers"]):
        matrices |= {f"blk.{index}.{name}": size for name, size in layer.items()}
        norms += [f"blk.{index}.attn_norm", f"blk.{index}.ffn_norm"]
    generator = numpy.random.default_rng(0)
    by_size = {}
    for rows, cols in set(matrices.values()):
        values = generator.normal(0, cols**-0.5, (DISTINCT_ROWS, cols)).astype(numpy.float32)
        by_size[rows, cols] = numpy.tile(gguf.quantize(values, kind), (rows // DISTINCT_ROWS, 1))
    for name, size in matrices.items():
        writer.add_tensor(f"{name}.weight", by_size[size], raw_dtype=kind)
    for name in norms:
        writer.add_tensor(f"{name}.weight", numpy.ones(hidden, numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    """Run both programs for each number of sessions."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("driver", type=Path, metavar="DRIVER")
    parser.add_argument("shape", type=Path, help="a folder in benches/shapes")
    parser.add_argument("--type", choices=["F16", "Q8_0", "Q4_0"], default="F16")
    parser.add_argument("--sessions", default="1,8")
    parser.add_argument("--actorlm", type=Path, default=Path("target/release/actorlm"))
    flags = parser.parse_args()
    os.environ.update(GGML_VK_DISABLE_COOPMAT="1", GGML_VK_DISABLE_COOPMAT2="1")
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "shape.gguf"
        write_model(flags.shape, gguf.GGMLQuantizationType[flags.type], file)
        command = [flags.actorlm, "bench", "--json", "--random-weights", "--model", file]
        command += [
            "--device",
            "wgpu",
            "--dispatch",
            "batched",
            "--kv-budget",
            "2GiB",
            "--runs",
            "3",
        ]
        command += ["--prompt", "512", "--generate", "32", "--sessions", flags.sessions]
        for sessions, own in zip(flags.sessions.split(","), lines_of(*command), strict=True):
            peer = lines_of(flags.driver, file, sessions)[0]
            figures = {key: round(own[key], 2) for key in peer}
            figures |= {f"llama_cpp_{key}": round(value, 2) for key, value in peer.items()}
            print(json.dumps({"sessions": int(sessions)} | figures), flush=True)


if __name__ == "__main__":
    main()
