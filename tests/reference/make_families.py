"""Write a tiny random checkpoint of each family but Llama under tests/fixtures.

They share tiny-bf16's tokenizer. Every norm, bias and scale is random, so that a misplaced one
shows, and every window is far shorter than the reference texts.
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers as hf

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
SHAPE: dict[str, Any] = {
    "vocab_size": 333,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
TOWER: dict[str, Any] = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
SLIDING, FULL = "sliding_attention", "full_attention"
QWEN_WINDOW: dict[str, Any] = {"use_sliding_window": True, "sliding_window": 90}
EXPERTS: dict[str, Any] = {"hidden_size": 64, "num_experts": 6, "moe_intermediate_size": 32}


def gemma4(**changes: Any) -> Any:
    """A Gemma 4 text config whose full layers have larger heads."""
    common = {
        "layer_types": [SLIDING, FULL],
        "sliding_window": 100,
        "global_head_dim": 128,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 5.0,
    }
    return hf.Gemma4TextConfig(**{**SHAPE, **common, **changes})


def models() -> dict[str, Any]:
    """Each checkpoint's model. Gemma 3 and Gemma 4 with experts lie beside a vision tower."""
    gemma3 = hf.Gemma3TextConfig(
        **SHAPE,
        layer_types=[SLIDING, FULL],
        sliding_window=50,
        query_pre_attn_scalar=40,
        rope_parameters={
            SLIDING: {"rope_type": "default", "rope_theta": 500.0},
            FULL: {"rope_type": "linear", "rope_theta": 20000.0, "factor": 8.0},
        },
    )
    siglip = hf.SiglipVisionConfig(**TOWER, image_size=8, patch_size=2)
    with_experts = gemma4(
        **EXPERTS,
        enable_moe_block=True,
        top_k_experts=3,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
    )
    tower = hf.Gemma4VisionConfig(
        **TOWER, num_key_value_heads=1, head_dim=16, patch_size=2, position_embedding_size=4
    )
    small = gemma4(
        num_hidden_layers=4,
        layer_types=[SLIDING, FULL] * 2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=16,
        vocab_size_per_layer_input=333,
    )
    unified = hf.Gemma4UnifiedTextConfig(
        **SHAPE,
        layer_types=[SLIDING, FULL],
        sliding_window=100,
        global_head_dim=128,
        attention_k_eq_v=True,
    )
    qwen_experts = {**SHAPE, **EXPERTS, "num_hidden_layers": 3, "mlp_only_layers": [1]}
    return {
        "mistral": hf.MistralForCausalLM(hf.MistralConfig(**SHAPE, sliding_window=70)),
        "qwen2": hf.Qwen2ForCausalLM(hf.Qwen2Config(**SHAPE, **QWEN_WINDOW, max_window_layers=1)),
        "qwen3": hf.Qwen3ForCausalLM(hf.Qwen3Config(**SHAPE, tie_word_embeddings=True)),
        "qwen3-moe": hf.Qwen3MoeForCausalLM(
            hf.Qwen3MoeConfig(**qwen_experts, num_experts_per_tok=3, norm_topk_prob=True)
        ),
        "gemma3": hf.Gemma3ForConditionalGeneration(
            hf.Gemma3Config(text_config=gemma3, vision_config=siglip, mm_tokens_per_image=4)
        ),
        "gemma4-dense": hf.Gemma4ForCausalLM(gemma4(tie_word_embeddings=False)),
        "gemma4-moe": hf.Gemma4ForConditionalGeneration(
            hf.Gemma4Config(text_config=with_experts, vision_config=tower)
        ),
        "gemma4-small": hf.Gemma4ForCausalLM(small),
        **granites(),
        **relatives_of_llama(),
        "gemma4-unified": hf.Gemma4UnifiedForConditionalGeneration(
            hf.Gemma4UnifiedConfig(text_config=unified, vision_config=None, audio_config=None)
        ),
    }


def granites() -> dict[str, Any]:
    """Granite's three types. The epsilon is large, so that scaling it wrongly shows."""
    shape = {key: value for key, value in SHAPE.items() if key != "head_dim"}
    shape |= {
        "hidden_size": 64,
        "intermediate_size": 32,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.3,
        "attention_multiplier": 0.1,
        "logits_scaling": 1.5,
        "rms_norm_eps": 0.05,
        "tie_word_embeddings": True,
    }
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    hybrid = hf.GraniteMoeHybridConfig(
        **shape, **experts, layer_types=[FULL] * 2, shared_intermediate_size=48
    )
    return {
        "granite": hf.GraniteForCausalLM(hf.GraniteConfig(**shape)),
        "granite-moe": hf.GraniteMoeForCausalLM(hf.GraniteMoeConfig(**shape, **experts)),
        "granite-hybrid": hf.GraniteMoeHybridForCausalLM(hybrid),
    }


def relatives_of_llama() -> dict[str, Any]:
    """Between them they have YaRN, partial rotary, layers without RoPE and scaled queries."""
    yarn = {
        "rope_type": "yarn",
        "rope_theta": 1000.0,
        "factor": 16.0,
        "original_max_position_embeddings": 128,
    }
    scaled = {**yarn, "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3}
    ministral3 = hf.Ministral3Config(**SHAPE, rope_parameters=scaled)
    pixtral = hf.PixtralVisionConfig(**TOWER, head_dim=16, image_size=8, patch_size=2)
    partial = {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.75}
    phi3 = hf.Phi3Config(**SHAPE, rope_parameters=partial, sliding_window=80, pad_token_id=0)
    ministral = hf.MinistralConfig(
        **SHAPE, layer_types=[FULL, SLIDING], sliding_window=60, rope_parameters=yarn
    )
    smollm3 = hf.SmolLM3Config(**SHAPE, no_rope_layer_interval=2, pad_token_id=0)
    return {
        "smollm3": hf.SmolLM3ForCausalLM(smollm3),
        "phi3": hf.Phi3ForCausalLM(phi3),
        "ministral": hf.MinistralForCausalLM(ministral),
        "ministral3": hf.Mistral3ForConditionalGeneration(
            hf.Mistral3Config(
                text_config=ministral3, vision_config=pixtral, tie_word_embeddings=False
            )
        ),
    }


def randomise(family: str, model: Any) -> None:
    """Give every vector values of its own."""
    for name, values in model.state_dict().items():
        if name.endswith(".bias"):
            values.uniform_(-1.0, 1.0)
        elif values.dim() == 1:
            values.uniform_(0.5, 1.5)
            if family == "gemma3":
                values -= 1.0
            elif family.startswith("gemma4") and "q_norm" in name:
                # Its scores have no scale but this gain.
                values *= 0.2
            elif name.endswith("router.scale"):
                values *= 10.0


def main() -> None:
    """Write the checkpoints of the families that the arguments name, or all."""
    torch.manual_seed(0)
    for family, model in models().items():
        if sys.argv[1:] and family not in sys.argv[1:]:
            continue
        folder = FIXTURES / f"tiny-{family}"
        shutil.rmtree(folder, ignore_errors=True)
        randomise(family, model)
        model.to(torch.bfloat16).save_pretrained(folder)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(FIXTURES / "tiny-bf16" / name, folder)


if __name__ == "__main__":
    main()
