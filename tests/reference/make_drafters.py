"""Write tiny random drafters under tests/fixtures, and record what their references draft.

Each format is written and run by its own package: `dflash`, `speculators` or transformers. The first
two pin older versions of what they need, so add them to requirements.txt's environment this way:

    pip install --no-deps dflash==0.1.0 speculators==0.9.0
    pip install loguru pydantic-settings openai datasets psutil hs-connectors==0.9.0

A reference names its `target` and `drafter` fixtures, and holds `config_override`, a history of
`tokens`, and `probes`. A probe drafts after the first `length` tokens, of which the last is the
anchor. It has the greedy `drafts` in float32, the `bfloat16_drafts`, and one of `rows` for each draft:

- `ids`: the five likeliest tokens, as ids of the target's vocabulary.
- `float32` and `bfloat16`: their log-probabilities. Where a row depends on earlier drafts, both
  runs are given those of the float32 run. For DFlash 2 they are from before the selector.
- `margin`: by how much the closest choice behind this draft was won. Rounding may change a draft
  whose margin is small, and the later ones that depend on it.
"""

import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import dflash.model as zlab
import speculators
import torch
import transformers as hf
from make_references import FIXTURES, TOP, VOCAB_SIZE, Float32Sums, write
from safetensors.torch import load_file, save_file
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

SLIDING, FULL = "sliding_attention", "full_attention"
# These cross the edges of pages, of the drafters' window of 24, and of Gemma's window of 100.
LENGTHS = [2, 5, 17, 24, 40, 64, 65, 99, 102, 130]
MASK_TOKEN = 2
ASSISTANT_STEPS = 5
DRAFT_VOCAB_SIZE = 128
# A history has no token for which rounding could swap two experts.
ROUTER_MARGIN = 0.2
LAYERS: dict[str, Any] = {
    "vocab_size": VOCAB_SIZE,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": 3000.0},
}
WINDOWED: dict[str, Any] = {
    "layer_types": [SLIDING, FULL],
    "use_sliding_window": True,
    "sliding_window": 24,
}


@dataclass
class Draft:
    """What one run drafts after one prefix. `logits` is [drafts, target vocabulary]."""

    tokens: list[int]
    logits: torch.Tensor
    margins: list[float]


# The arguments are the drafter, the target, the prefix, and drafts to follow in place of its own.
Drafting = Callable[[Any, Any, list[int], list[int] | None], Draft]


@dataclass
class Case:
    """One reference file. Without `make`, it uses the checkpoint of the case named `drafter`."""

    target: str
    make: Callable[[Path, Any], None] | None
    load: Callable[..., Any]
    draft: Drafting
    drafter: str | None = None
    config_override: dict[str, Any] = field(default_factory=dict)


def randomise(model: Any) -> None:
    """Give every tensor values at which it matters, with attention that picks out a few keys."""
    for name, values in model.state_dict().items():
        if not values.is_floating_point():
            continue
        if values.dim() == 1:
            values.uniform_(0.5, 1.5)
        elif name.endswith("base_kernel"):
            values.uniform_(-0.4, 0.4)
            values[:, 0] += 1.0
        else:
            values.normal_(0.0, values.shape[-1] ** -0.5)
        if "q_norm" in name:
            # Gemma's scores have no scale but this gain.
            values *= 0.15 if name.startswith("model.") else 2.0
        elif "kernel_projection" in name:
            values *= 0.3
        elif "post_" in name and not name.startswith("layers."):
            # An assistant would otherwise amplify rounding from each step to the next.
            values *= 0.4
        elif "codebook" in name:
            values *= 3.0
        elif name == "norm.weight":
            values *= 2.0
        elif name.startswith("layers.") and name.endswith(("o_proj.weight", "down_proj.weight")):
            # The targets' embeddings are small, and would otherwise be drowned.
            values *= 0.3


def gap(scores: torch.Tensor, place: int = 1) -> torch.Tensor:
    """How far the score in this place, counted from 1, is ahead of the next."""
    ranked = scores.float().topk(place + 1).values
    return ranked[..., -2] - ranked[..., -1]


def taps(target: Any, tokens: list[int], layers: list[int]) -> torch.Tensor:
    """The residual stream after each layer, side by side. The last layer's is not normed."""
    outputs: dict[int, torch.Tensor] = {}
    stack = target.get_decoder().layers

    def keep(layer: Any, _: Any, output: torch.Tensor) -> None:
        outputs[list(stack).index(layer)] = output

    hooks = [layer.register_forward_hook(keep) for layer in stack]
    target(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.cat([outputs[layer] for layer in layers], -1)


def zlab_maker(kind: Any, settings: dict[str, Any], **changes: Any) -> Callable[[Path, Any], None]:
    """A writer of z-lab's format, with `settings` in `dflash_config`."""

    def make(folder: Path, target: Any) -> None:
        text = target.config.get_text_config()
        config = hf.Qwen3Config(
            **{**LAYERS, **changes},
            hidden_size=text.hidden_size,
            num_target_layers=text.num_hidden_layers,
            dflash_config={"mask_token_id": MASK_TOKEN, **settings},
        )
        model = kind(config)
        randomise(model)
        model.to(torch.bfloat16).save_pretrained(folder)
        # Published DFlash 2 checkpoints have no `.weight` after their codebooks' names.
        path = folder / "model.safetensors"
        tensors = {
            name.replace("codebook.weight", "codebook"): values.clone()
            for name, values in load_file(path).items()
        }
        save_file(tensors, path, {"format": "pt"})

    return make


def zlab_draft(drafter: Any, target: Any, prefix: list[int], _: list[int] | None) -> Draft:
    """One block from the `dflash` package's model."""
    block = torch.tensor([[prefix[-1]] + [MASK_TOKEN] * (drafter.block_size - 1)])
    scale = zlab._draft_value(drafter.config, "input_embedding_scale", 1.0)
    hidden = drafter(
        position_ids=torch.arange(len(prefix) - 1 + drafter.block_size)[None],
        noise_embedding=zlab._raw_input_embeddings(target, block, scale),
        target_hidden=taps(target, prefix[:-1], drafter.target_layer_ids),
    )[:, 1:]
    logits = drafter.compute_logits(hidden, target.lm_head)[0]
    if not isinstance(drafter, zlab.DFlash2DraftModel):
        return Draft(logits.argmax(-1).tolist(), logits, gap(logits).tolist())

    path = drafter.propose(hidden, block[:, 0], target.lm_head, 0.0)[0]
    selector = drafter.candidate_selector
    previous = torch.cat([block[0, :1], path[0, :-1]])
    queries = selector.predecessor_codebook(previous) * selector.hidden_projection(hidden[0])
    scores = logits + queries @ selector.successor_codebook.weight.T
    # A rival must both be a candidate and outscore the winner, or the winner must drop out.
    ranked = logits.topk(selector.top_k + 1).values
    behind = torch.maximum(scores.gather(1, path.T) - scores, ranked[:, -2:-1] - logits)
    nearest_rival = behind.scatter(1, path.T, torch.inf).amin(-1)
    margins = torch.minimum(nearest_rival, logits.gather(1, path.T)[:, 0] - ranked[:, -1])
    return Draft(path[0].tolist(), logits, margins.tolist())


def make_speculators(folder: Path, target: Any) -> None:
    """Write the speculators format, with a head of its own over a part of the vocabulary."""
    config = speculators.DFlashSpeculatorConfig(
        transformer_layer_config=hf.LlamaConfig(**LAYERS, hidden_size=target.config.hidden_size),
        draft_vocab_size=DRAFT_VOCAB_SIZE,
        block_size=8,
        aux_hidden_state_layer_ids=[1, 2],
        mask_token_id=MASK_TOKEN,
        speculators_config=speculators.SpeculatorsConfig(
            algorithm="dflash",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=7)],
            default_proposal_method="greedy",
            verifier=speculators.VerifierConfig(
                name_or_path="tests/fixtures/tiny-bf16", architectures=["LlamaForCausalLM"]
            ),
        ),
    )
    model = speculators.DFlashDraftModel(config)
    randomise(model)
    kept = torch.randperm(VOCAB_SIZE)[:DRAFT_VOCAB_SIZE].sort().values
    model.load_vocab_mappings(
        torch.isin(torch.arange(VOCAB_SIZE), kept), kept - torch.arange(DRAFT_VOCAB_SIZE)
    )
    model.to(torch.bfloat16).save_pretrained(folder)
    for source in folder.glob("*.py"):
        source.unlink()


def load_speculators(folder: Path, dtype: torch.dtype) -> Any:
    """Load it with attention that needs no compiler. It reads the target by a relative path."""
    config = speculators.DFlashSpeculatorConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    return speculators.DFlashDraftModel.from_pretrained(folder, config=config, dtype=dtype)


def speculators_draft(drafter: Any, target: Any, prefix: list[int], _: list[int] | None) -> Draft:
    """One block from that package's only forward pass, which is for training on a whole text."""
    tokens = prefix + [0] * drafter.block_size
    features = taps(target, tokens, [layer - 1 for layer in drafter.target_layer_ids])
    is_anchor = torch.arange(len(tokens))[None] == len(prefix) - 1
    own_logits = drafter._backbone_forward(
        hidden_states=features,
        input_ids=torch.tensor([tokens]),
        loss_mask=is_anchor,
        verifier_last_hidden_states=features[..., : drafter.hidden_size],
        document_ids=torch.zeros(1, len(tokens), dtype=torch.long),
        max_anchors=1,
    )[1][0, 1:]
    logits = own_logits.new_full((len(own_logits), VOCAB_SIZE), -torch.inf)
    logits[:, torch.arange(DRAFT_VOCAB_SIZE) + drafter.d2t] = own_logits
    return Draft(logits.argmax(-1).tolist(), logits, gap(logits).tolist())


def assistant_maker(hidden_size: int, **head: Any) -> Callable[[Path, Any], None]:
    """A writer of Gemma 4 assistants, whose attention has the target's shape."""

    def make(folder: Path, target: Any) -> None:
        text = target.config.get_text_config()
        sliding, full = text.per_layer_config[0], text.per_layer_config[1]
        layers = hf.Gemma4TextConfig(
            vocab_size=VOCAB_SIZE,
            hidden_size=hidden_size,
            intermediate_size=64,
            num_hidden_layers=3,
            num_kv_shared_layers=3,
            layer_types=[SLIDING, SLIDING, FULL],
            num_attention_heads=text.num_attention_heads,
            num_key_value_heads=sliding.num_key_value_heads,
            num_global_key_value_heads=full.num_key_value_heads,
            head_dim=sliding.head_dim,
            global_head_dim=full.head_dim,
            attention_k_eq_v=text.attention_k_eq_v,
            sliding_window=text.sliding_window,
            max_position_embeddings=2048,
            hidden_size_per_layer_input=0,
            vocab_size_per_layer_input=0,
        )
        config = hf.Gemma4AssistantConfig(
            text_config=layers, backbone_hidden_size=text.hidden_size, **head
        )
        model = hf.Gemma4AssistantForCausalLM(config)
        randomise(model)
        model.lm_head.weight *= 2.0
        if model.masked_embedding is not None:
            model.masked_embedding.token_ordering.copy_(torch.randperm(VOCAB_SIZE))
        model.to(torch.bfloat16).save_pretrained(folder)

    return make


def assistant_draft(
    drafter: Any, target: Any, prefix: list[int], follow: list[int] | None
) -> Draft:
    """Drafts from transformers' candidate generator, as after a step that decoded one token."""
    outputs = target(
        torch.tensor([prefix[:-1]]),
        use_cache=False,
        output_hidden_states=True,
        return_shared_kv_states=True,
    )
    # After such a step the cache gives one window of keys. After longer steps it gives more.
    window = target.config.get_text_config().sliding_window
    shared = {
        FULL: outputs.shared_kv_states[FULL],
        SLIDING: tuple(part[:, :, -window:] for part in outputs.shared_kv_states[SLIDING]),
    }
    forced = iter([prefix[-1], *follow]) if follow else None

    def embed(token: torch.Tensor) -> torch.Tensor:
        return target.get_input_embeddings()(torch.tensor([[next(forced)]]) if forced else token)

    centroid_margins = []

    def note_margin(_: Any, __: Any, scores: torch.Tensor) -> None:
        centroid_margins.append(gap(scores, drafter.config.centroid_intermediate_top_k).item())

    head = drafter.masked_embedding
    hook = head.centroids.register_forward_hook(note_margin) if head else None
    drafter.generation_config.num_assistant_tokens = ASSISTANT_STEPS
    generator = SinglePositionMultiTokenCandidateGenerator(
        drafter, embed, hf.GenerationConfig(max_length=2048)
    )
    seen = SimpleNamespace(hidden_states=outputs.hidden_states, shared_kv_states=shared)
    tokens, logits = generator.get_candidates(torch.tensor([prefix]), {}, seen, False, 0)
    logits = logits[0]
    margins = gap(logits)
    if hook:
        hook.remove()
        margins = torch.minimum(margins, torch.tensor(centroid_margins))
        # Tokens outside the chosen centroids hold a filler, just under the lowest real logit.
        logits = logits.masked_fill(logits == logits.amin(-1, keepdim=True), -torch.inf)
    return Draft(tokens[0, len(prefix) :].tolist(), logits, margins.tolist())


def cases() -> dict[str, Case]:
    """Each reference by its name, which is also that of its checkpoint."""
    first, second = zlab.DFlashDraftModel, zlab.DFlash2DraftModel
    both = {"target_layer_ids": [0, 1]}
    llama = zlab_maker(first, both, block_size=8)
    qwen3 = zlab_maker(first, {**both, "block_size": 8}, **WINDOWED, num_attention_heads=4)
    gemma4 = zlab_maker(
        first, both, **WINDOWED, block_size=16, head_dim=128, final_logit_softcapping=5.0
    )
    scales = {"target_layer_ids": [0, 2], "input_embedding_scale": 0.5, "output_multiplier": 0.7}
    scaled = zlab_maker(first, scales, block_size=5, num_key_value_heads=2)
    selector = {"selector_rank": 64, "selector_top_k": 16}
    convolution = {"conv_kernel_size": 2, "conv_group_size": 16}
    dflash2 = zlab_maker(second, {**both, **selector, **convolution, "block_size": 8}, **WINDOWED)
    centroids = assistant_maker(
        64, use_ordered_embeddings=True, num_centroids=37, centroid_intermediate_top_k=4
    )
    block = (first.from_pretrained, zlab_draft)
    assistant = (hf.Gemma4AssistantForCausalLM.from_pretrained, assistant_draft)
    return {
        "dflash-llama": Case("tiny-bf16", llama, *block),
        "dflash-qwen3": Case("tiny-qwen3", qwen3, *block),
        "dflash-qwen3-causal": Case(
            "tiny-qwen3", None, *block, "dflash-qwen3", {"is_causal": True}
        ),
        "dflash-qwen3-bidirectional": Case(
            "tiny-qwen3", None, *block, "dflash-qwen3", {"is_causal": False}
        ),
        "dflash-gemma4": Case("tiny-gemma4-moe", gemma4, *block),
        "dflash-scaled": Case("tiny-gemma4-small", scaled, *block),
        "dflash2-qwen3": Case("tiny-qwen3", dflash2, second.from_pretrained, zlab_draft),
        "dflash-speculators": Case(
            "tiny-bf16", make_speculators, load_speculators, speculators_draft
        ),
        "assistant-gemma4": Case("tiny-gemma4-moe", assistant_maker(32), *assistant),
        "assistant-centroids": Case("tiny-gemma4-dense", centroids, *assistant),
        "assistant-shared-kv": Case("tiny-gemma4-small", assistant_maker(64), *assistant),
    }


def load_target(name: str, dtype: torch.dtype) -> Any:
    """Load one of the tiny models."""
    return hf.AutoModelForCausalLM.from_pretrained(
        FIXTURES / name, dtype=dtype, experts_implementation="eager"
    )


def history(target: Any) -> list[int]:
    """Random tokens, each drawn again until its choices of experts are clear."""
    margins: list[float] = []

    def note_margin(_: Any, __: Any, output: tuple[torch.Tensor, ...]) -> None:
        margins.append(gap(output[0][-1].log(), output[2].shape[-1]).item())

    routers = [module for module in target.modules() if type(module).__name__.endswith("Router")]
    hooks = [router.register_forward_hook(note_margin) for router in routers]
    tokens: list[int] = []
    while len(tokens) < LENGTHS[-1]:
        longer = [*tokens, int(torch.randint(4, VOCAB_SIZE, ()))]
        margins.clear()
        if routers:
            target(torch.tensor([longer]), use_cache=False)
        if all(margin > ROUTER_MARGIN for margin in margins):
            tokens = longer
    for hook in hooks:
        hook.remove()
    return tokens


def rows(exact: Draft, rounded: Draft) -> list[dict[str, Any]]:
    """The likeliest tokens of each draft position. A token that a run left out has `null`."""
    ids = exact.logits.topk(TOP).indices

    def logprobs(draft: Draft, row: int) -> list[float | None]:
        values = draft.logits[row].float().log_softmax(-1)[ids[row]].tolist()
        return [round(value, 5) if value > -torch.inf else None for value in values]

    return [
        {
            "ids": ids[row].tolist(),
            "float32": logprobs(exact, row),
            "bfloat16": logprobs(rounded, row),
            "margin": round(margin, 3),
        }
        for row, margin in enumerate(exact.margins)
    ]


def record(name: str, case: Case) -> dict[str, Any]:
    """Write the case's checkpoint, read it back, and draft after each prefix."""
    folder = FIXTURES / (case.drafter or name)
    target = load_target(case.target, torch.float32)
    if case.make:
        shutil.rmtree(folder, ignore_errors=True)
        case.make(folder, target)

    def load(dtype: torch.dtype) -> Any:
        if not case.config_override:
            return case.load(folder, dtype=dtype)
        config = json.loads((folder / "config.json").read_text()) | case.config_override
        return case.load(folder, dtype=dtype, config=hf.Qwen3Config(**config))

    wide = (load(torch.float32), target)
    narrow = (load(torch.bfloat16), load_target(case.target, torch.bfloat16))
    tokens = history(target)
    probes = []
    for length in LENGTHS:
        prefix = tokens[:length]
        exact = case.draft(*wide, prefix, None)
        probes.append(
            {
                "length": length,
                "drafts": exact.tokens,
                "bfloat16_drafts": case.draft(*narrow, prefix, None).tokens,
                "rows": rows(exact, case.draft(*narrow, prefix, exact.tokens)),
            }
        )
    return {
        "target": case.target,
        "drafter": folder.name,
        "config_override": case.config_override,
        "tokens": tokens,
        "probes": probes,
    }


def main() -> None:
    """Write the cases that the arguments name, or all. Run it from the repository's root."""
    for seed, (name, case) in enumerate(cases().items()):
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        torch.manual_seed(seed)
        with torch.no_grad(), Float32Sums():
            write(name, record(name, case))


if __name__ == "__main__":
    main()
