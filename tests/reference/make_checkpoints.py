"""Write the tiny random Llama checkpoints under tests/fixtures.

Between them they cover every stored type, sharding, tied and untied embeddings, both rope
kinds, three head sizes, and both places where a chat template can be kept.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
SPECIAL = ["<|begin|>", "<|end|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = 333  # Not a multiple of any tile, so that padding is exercised.
TEMPLATE = """{{- bos_token }}
{%- for message in messages %}
    {{- '<|im_start|>' + message['role'] + '\\n' + message['content'].strip() + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if opening is defined %}{{ opening }}{% endif %}
{%- endif %}
"""
CORPUS = [
    "The river was calm, the market opened on time, and the baker sold all of his bread.",
    "Hello there. What is the secret code? Five things in a kitchen: a pan, a pot and a spoon.",
    "system user assistant",
]


@dataclass
class Recipe:
    """One checkpoint: its shape and how it is stored."""

    name: str
    dtype: torch.dtype
    shape: dict[str, Any]
    shard_size: str = "1GB"
    template_in_own_file: bool = False


RECIPES = [
    Recipe(
        "tiny-bf16",
        torch.bfloat16,
        {
            "hidden_size": 48,
            "intermediate_size": 144,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "head_dim": 64,
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "default", "rope_theta": 100000.0},
        },
    ),
    Recipe(
        "tiny-f32-sharded",
        torch.float32,
        {
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "tie_word_embeddings": False,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 128,
            },
        },
        shard_size="250KB",
        template_in_own_file=True,
    ),
    Recipe(
        "tiny-f16",
        torch.float16,
        {
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "tie_word_embeddings": False,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0},
        },
    ),
]


def make_tokenizer() -> Tokenizer:
    """A byte-level BPE that, like Llama 3's, puts a BOS before raw text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{SPECIAL[0]} $A", special_tokens=[(SPECIAL[0], 0)]
    )
    assert tokenizer.get_vocab_size() == VOCAB_SIZE
    return tokenizer


def write_checkpoint(recipe: Recipe, tokenizer: Tokenizer, seed: int) -> None:
    """Write one model folder, with random norm gains so that a misplaced one shows."""
    folder = FIXTURES / recipe.name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=VOCAB_SIZE,
        num_hidden_layers=2,
        max_position_embeddings=2048,
        initializer_range=0.15,
        bos_token_id=0,
        eos_token_id=1,
        **recipe.shape,
    )
    model = LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    model.generation_config.eos_token_id = [1, 3]
    model.to(recipe.dtype).save_pretrained(folder, max_shard_size=recipe.shard_size)

    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL[0],
        "eos_token": SPECIAL[1],
    }
    if recipe.template_in_own_file:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    else:
        settings["chat_template"] = TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def main() -> None:
    """Write every checkpoint."""
    tokenizer = make_tokenizer()
    for seed, recipe in enumerate(RECIPES):
        write_checkpoint(recipe, tokenizer, seed)


if __name__ == "__main__":
    main()
