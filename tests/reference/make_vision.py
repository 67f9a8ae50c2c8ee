"""Write tiny random checkpoints that can see, and record what transformers computes with images.

For each conversation a reference has the prompt's ids from the model's processor, a continuation,
and before each token of that the five likeliest with their log-probabilities in float32 and in
bfloat16. The pictures are those of make_images.py.
"""

import shutil
import sys
from typing import Any

import torch
import transformers as hf
from make_families import FIXTURES, FULL, SHAPE, SLIDING, gemma4, randomise
from make_images import IMAGES, SHAPES
from make_references import TOP, VOCAB_SIZE, Float32Sums, write

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CONTINUATION = 16
TEXT: dict[str, Any] = {"vocab_size": 352, "pad_token_id": 1}
TOWER: dict[str, Any] = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
GEMMA_TOKENS = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
AUDIO_TOKENS = {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
IDEFICS_TOKENS = [
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<end_of_utterance>",
    *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
]
TEMPLATE = """{{- bos_token }}
{%- for message in messages %}
    {{- '<|im_start|>' + message['role'] + '\\n' }}
    {%- if message['content'] is string %}
        {{- message['content'] }}
    {%- else %}
        {%- for part in message['content'] %}
            {{- 'MARKER' if part['type'] == 'image' else part['text'] }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
{%- endif %}
"""


def tokenizer(special_tokens: list[str] | dict[str, str]) -> Any:
    """tiny-bf16's tokenizer with more tokens."""
    source = FIXTURES / "tiny-bf16"
    return hf.AutoTokenizer.from_pretrained(
        source, pad_token="<|end|>", extra_special_tokens=special_tokens
    )


def idefics3() -> tuple[Any, Any]:
    """A model and processor with up to ten tiles of 16 tokens."""
    words = tokenizer(IDEFICS_TOKENS)
    config = hf.Idefics3Config(
        text_config=hf.LlamaConfig(**SHAPE | TEXT),
        vision_config=hf.Idefics3VisionConfig(**TOWER, image_size=48),
        scale_factor=3,
        image_token_id=words.convert_tokens_to_ids("<image>"),
        pad_token_id=1,
    )
    images = hf.Idefics3ImageProcessor(
        size={"longest_edge": 130}, max_image_size={"longest_edge": 48}
    )
    processor = hf.Idefics3Processor(images, words, 16, TEMPLATE.replace("MARKER", "<image>"))
    return hf.Idefics3ForConditionalGeneration(config), processor


def gemma3() -> tuple[Any, Any]:
    """A model and processor whose one tile is longer than the sliding window."""
    words = tokenizer(GEMMA_TOKENS)
    config = hf.Gemma3Config(
        text_config=hf.Gemma3TextConfig(
            **SHAPE | TEXT, layer_types=[SLIDING, FULL], sliding_window=30, query_pre_attn_scalar=40
        ),
        vision_config=hf.SiglipVisionConfig(**TOWER, image_size=56, vision_use_head=False),
        mm_tokens_per_image=49,
        boi_token_index=words.boi_token_id,
        eoi_token_index=words.eoi_token_id,
        image_token_index=words.image_token_id,
    )
    images = hf.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    processor = hf.Gemma3Processor(images, words, TEMPLATE.replace("MARKER", words.boi_token), 49)
    return hf.Gemma3ForConditionalGeneration(config), processor


def gemma4_like(prefix: str, text: Any, vision: Any) -> tuple[Any, Any]:
    """A model and processor of the classes whose names begin with `prefix`."""
    words = tokenizer(GEMMA_TOKENS | AUDIO_TOKENS)
    ids = {f"{name}_id": getattr(words, f"{name}_id") for name in GEMMA_TOKENS}

    def make(kind: str, *args: Any, **options: Any) -> Any:
        return getattr(hf, prefix + kind)(*args, **options)

    config = make("Config", text_config=text, vision_config=vision, audio_config=None, **ids)
    processor = make(
        "Processor",
        make("AudioFeatureExtractor"),
        make("ImageProcessor", patch_size=4, pooling_kernel_size=2, max_soft_tokens=70),
        words,
        make("VideoProcessor"),
        TEMPLATE.replace("MARKER", words.image_token),
    )
    return make("ForConditionalGeneration", config), processor


def gemma4_tower(**changes: Any) -> Any:
    """The config of a Gemma 4 tower."""
    sizes = {"head_dim": 16, "pooling_kernel_size": 2, "position_embedding_size": 140}
    return hf.Gemma4VisionConfig(**TOWER, **sizes, num_key_value_heads=2, **changes)


def checkpoints() -> dict[str, tuple[Any, Any]]:
    """Each checkpoint's model and processor. Gemma 4 comes in the styles of its published sizes."""
    both_ways: dict[str, Any] = {**TEXT, "use_bidirectional_attention": "vision"}
    unified_text = hf.Gemma4UnifiedTextConfig(
        **SHAPE | both_ways, layer_types=[SLIDING, FULL], sliding_window=100, global_head_dim=64
    )
    unified_vision = hf.Gemma4UnifiedVisionConfig(
        patch_size=4, pooling_kernel_size=2, mm_embed_dim=32, output_proj_dims=32, mm_posemb_size=70
    )
    small_text = gemma4(
        **TEXT, global_head_dim=64, hidden_size_per_layer_input=16, vocab_size_per_layer_input=352
    )
    return {
        "vision-idefics3": idefics3(),
        "vision-gemma3": gemma3(),
        "vision-gemma4": gemma4_like(
            "Gemma4", gemma4(**both_ways, sliding_window=40), gemma4_tower(standardize=True)
        ),
        "vision-gemma4-small": gemma4_like(
            "Gemma4", small_text, gemma4_tower(use_clipped_linears=True)
        ),
        "vision-gemma4-unified": gemma4_like("Gemma4Unified", unified_text, unified_vision),
    }


def randomise_tower(model: Any) -> None:
    """Give every part of the tower an effect. As they are made, some are zero or clip nothing."""
    for name, values in model.state_dict().items():
        if "language_model" in name or "lm_head" in name:
            continue
        if name.endswith(("put_min", "put_max")):
            values.uniform_(1.0, 2.0).mul_(-1.0 if name.endswith("min") else 1.0)
        elif "position" in name or "pos_emb" in name:
            values.normal_(0.0, 0.5)
        elif values.dim() > 1:
            values.normal_(0.0, values[0].numel() ** -0.5)


def conversations(with_turns: bool) -> list[list[dict[str, Any]]]:
    """One for each picture and, `with_turns`, a long one in which a picture comes twice."""

    def message(role: str, *parts: str) -> dict[str, Any]:
        content = [
            {"type": "image", "path": str(IMAGES / f"{part}.png")}
            if part in SHAPES
            else {"type": "text", "text": part}
            for part in parts
        ]
        return {"role": role, "content": content}

    turns = [
        message("user", "Compare ", "small", "strip", " with this."),
        message("assistant", "They differ."),
        message("user", "And now?", "small"),
    ]
    return [[message("user", name, "What is drawn here?")] for name in SHAPES] + [
        turns
    ] * with_turns


def logprobs(model: Any, prompt: Any, continuation: torch.Tensor) -> torch.Tensor:
    """The log-probabilities before each token of the continuation."""
    inputs = dict(prompt)
    added = continuation[None, :-1]
    fillers = {"input_ids": added, "attention_mask": torch.ones_like(added)}
    for key in inputs.keys() & {*fillers, "token_type_ids", "mm_token_type_ids"}:
        inputs[key] = torch.cat([inputs[key], fillers.get(key, torch.zeros_like(added))], 1)
    inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
    with torch.no_grad(), Float32Sums():
        logits: torch.Tensor = model(**inputs, use_cache=False).logits
    return logits[0, -len(continuation) :].float().log_softmax(-1)


def record(name: str, source: str) -> None:
    """Write one model's reference. The published model's continuation is its own answer."""
    processor = hf.AutoProcessor.from_pretrained(source)
    load = hf.AutoModelForImageTextToText.from_pretrained
    models = {dtype: load(source, dtype=dtype) for dtype in ("float32", "bfloat16")}
    cases = []
    for messages in conversations(with_turns=source != SMOLVLM):
        prompt = processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        ids = prompt["input_ids"][0].tolist()
        continuation = torch.randint(4, VOCAB_SIZE, (CONTINUATION,))
        if source == SMOLVLM:
            lengths = {"min_new_tokens": CONTINUATION, "max_new_tokens": CONTINUATION}
            continuation = models["float32"].generate(**prompt, **lengths)[0, len(ids) :]
        found = {dtype: logprobs(model, prompt, continuation) for dtype, model in models.items()}
        top = found["float32"].topk(TOP).indices
        for part in (part for message in messages for part in message["content"]):
            if "path" in part:
                part["path"] = part["path"].removeprefix(f"{IMAGES}/")
        rounded = {
            dtype: values.gather(1, top).double().round(decimals=6).tolist()
            for dtype, values in found.items()
        }
        case = {"messages": messages, "prompt": ids, "continuation": continuation.tolist()}
        cases.append({**case, "ids": top.tolist(), **rounded})
    write(name, {"cases": cases})


def main() -> None:
    """Write and record the models that the arguments name, or all."""
    wanted = sys.argv[1:]
    torch.manual_seed(0)
    for name, (model, processor) in checkpoints().items():
        if wanted and name not in wanted:
            continue
        folder = FIXTURES / name
        shutil.rmtree(folder, ignore_errors=True)
        randomise(name.removeprefix("vision-"), model)
        randomise_tower(model)
        model.to(torch.bfloat16).save_pretrained(folder)
        processor.save_pretrained(folder)
        record(name, str(folder))
    if not wanted or "smolvlm-256m" in wanted:
        record("smolvlm-256m", SMOLVLM)


if __name__ == "__main__":
    main()
