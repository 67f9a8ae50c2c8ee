"""Write a tiny gpt-oss that has learnt three replies by heart, to tests/fixtures/gpt-oss-harmony.

    python make_harmony.py TEMPLATE

TEMPLATE is gpt-oss's published chat template, which spells the replies. It is not saved with the
model. The model calls a tool if it is offered one and has no result yet, and else it answers.
"""

import json
import random
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from make_gpt_oss import CONFIG
from make_references import FIXTURES

FOLDER = FIXTURES / "gpt-oss-harmony"
MARKERS = [
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "return", "call")
]
FIRST_MERGED_TOKEN = 260
STEPS = 260
TOOL = {
    "name": "weather",
    "description": "Looks up.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
CALL = {
    "role": "assistant",
    "thinking": "Use the tool.",
    "tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}],
}
RESULT = {"role": "tool", "content": "Snow"}
ANSWER = {"role": "assistant", "thinking": "Keep brief.", "content": "Very cold!"}


def write_tokenizer() -> hf.PreTrainedTokenizerFast:
    """The tiny model's bytes, and harmony's markers in place of its merged tokens."""
    tokenizer = json.loads((FIXTURES / "tiny-bf16" / "tokenizer.json").read_text())
    model, added = tokenizer["model"], tokenizer["added_tokens"]
    model["vocab"] = {text: id for text, id in model["vocab"].items() if id < FIRST_MERGED_TOKEN}
    model["merges"] = []
    added += [
        {**added[0], "id": id, "content": marker}
        for id, marker in enumerate(MARKERS, FIRST_MERGED_TOKEN)
    ]
    (FOLDER / "tokenizer.json").write_text(json.dumps(tokenizer))
    (FOLDER / "tokenizer_config.json").write_text('{"eos_token": "<|return|>"}\n')
    return hf.PreTrainedTokenizerFast.from_pretrained(FOLDER)


def sample(
    tokenizer: hf.PreTrainedTokenizerFast, template: str, kind: int
) -> tuple[list[int], list[int]]:
    """The ids of a prompt and of its reply. The date, the effort and the system prompt vary."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": "Be kind."}] * random.randrange(
        2
    )
    rests: list[list[dict[str, Any]]] = [[ANSWER], [CALL], [CALL, RESULT, ANSWER]]
    messages += [
        {"role": "user", "content": "Is it cold?"},
        *rests[kind],
    ]
    tools = [{"type": "function", "function": TOOL}] if kind else None
    effort = random.choice(["low", "medium", "high"])
    prompt, whole = (
        tokenizer.apply_chat_template(
            shown,
            tools,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=shown is not messages,
            reasoning_effort=effort,
        )
        for shown in (messages[:-1], messages)
    )
    # The reply opens with its own reasoning, whatever the template keeps of earlier ones.
    reply = whole[whole.rindex("<|channel|>analysis") :]
    date = (
        f"{random.randrange(2025, 2100)}-{random.randrange(1, 13):02}-{random.randrange(1, 32):02}"
    )
    prompt = re.sub(r"\d{4}-\d\d-\d\d", date, prompt)
    return tokenizer.encode(prompt, add_special_tokens=False), tokenizer.encode(
        reply, add_special_tokens=False
    )


def main() -> None:
    """Train it and save it."""
    random.seed(0)
    torch.manual_seed(0)
    template = Path(sys.argv[1]).read_text()
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    tokenizer = write_tokenizer()
    sizes = {
        "head_dim": 16,
        "num_local_experts": 2,
        "intermediate_size": 32,
        "sliding_window": 128,
        "initializer_range": 0.05,
    }
    end = tokenizer.convert_tokens_to_ids("<|return|>")
    model = hf.GptOssForCausalLM(hf.GptOssConfig(**{**CONFIG, **sizes, "eos_token_id": end}))
    optimizer = torch.optim.AdamW(model.parameters(), lr=8e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=STEPS)
    for step in range(STEPS):
        worst = 0.0
        for kind in range(3):
            prompt, reply = sample(tokenizer, template, kind)
            logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
            losses = torch.nn.functional.cross_entropy(
                logits, torch.tensor(reply), reduction="none"
            )
            (losses.mean() + losses.max() / 4).backward()
            worst = max(worst, losses.max().item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 20 == 19:
            print(f"step {step + 1}: the worst token's loss is {worst:.3f}", flush=True)
    model.to(torch.bfloat16).save_pretrained(FOLDER)


if __name__ == "__main__":
    main()
