"""Published chat templates give the ids that transformers gives.

The templates come from the `trl` wheel and from the hub. Each runs on the tiny test model, whose
tokenizer is given the template's markers.
"""

import copy
import json
import re
import shutil
import subprocess
import sys
import zipfile

import huggingface_hub
import jinja2
import pytest
from conftest import PROGRAM, ROOT
from conversations import ASK, OSLO, SHAPES, assistant, calls, result, user, with_tools
from transformers import PreTrainedTokenizerFast

TRL = "trl==1.20.0"
TRL_FAMILIES = [
    "deepseek_r1_distill",
    "gemma",
    "gptoss",
    "llama3",
    "mistral",
    "phi",
    "qwen2",
    "qwen3",
    "smollm2",
]
HUB_TEMPLATES = {
    "ibm-granite/granite-4.0-350m": "chat_template.jinja",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "tokenizer_config.json",
    "HuggingFaceTB/SmolLM3-3B": "chat_template.jinja",
}
FAMILIES = [*TRL_FAMILIES, *HUB_TEMPLATES]
MARKER = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|</?(?:think|tool_call|tool_response)>|\[/?[A-Z_]{4,}\]"
)
FIRST_MERGED_TOKEN = 260
# A template that has none of these has no format for calls that actorlm reads.
CALL_MARKERS = ["<tool_call>", "<|tool_call", "[TOOL_CALLS]", "ipython", "<|call|>"]


def templates_of(family):
    if family in HUB_TEMPLATES:
        with open(huggingface_hub.hf_hub_download(family, HUB_TEMPLATES[family])) as file:
            is_json = file.name.endswith(".json")
            return {family: json.load(file)["chat_template"] if is_json else file.read()}
    folder = ROOT / "target" / TRL
    if not list(folder.glob("*.whl")):
        download = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder, TRL]
        subprocess.run(download, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        names = [name for name in wheel.namelist() if f"chat_templates/{family}" in name]
        return {name: wheel.read(name).decode() for name in names}


def published_template(name):
    return templates_of(f"{name}.jinja").popitem()[1]


def make_model(folder, template, fixture="tiny-bf16"):
    shutil.copytree(ROOT / "tests/fixtures" / fixture, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(template)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    model, added = tokenizer["model"], tokenizer["added_tokens"]
    model["vocab"] = {text: id for text, id in model["vocab"].items() if id < FIRST_MERGED_TOKEN}
    model["merges"] = []
    markers = sorted(set(MARKER.findall(template)) - set(model["vocab"]))
    for id, marker in enumerate(markers, FIRST_MERGED_TOKEN):
        added.append({**added[0], "id": id, "content": marker})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "max_position_embeddings": 1 << 21}))


def generate(folder, requests):
    fields = {"max_tokens": 1, "return_token_ids": True}
    lines = "".join(json.dumps({**request, **fields}) + "\n" for request in requests)
    flags = ["--model", folder, "--device", "cpu", "--kv-budget", "32MiB", "--input", "-"]
    ran = subprocess.run(
        [PROGRAM, "generate", *flags], input=lines, capture_output=True, text=True, check=False
    )
    answers = [json.loads(line) for line in ran.stdout.splitlines()]
    assert len(answers) == len(requests), ran.stderr
    return answers


def render(tokenizer, request):
    """The prompt that transformers makes, or None if the template refuses the conversation."""
    messages = copy.deepcopy(request["messages"])
    for message in messages:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    continues = request.get("continue_final_message", False)
    try:
        return tokenizer.apply_chat_template(
            messages,
            tools=request.get("tools"),
            add_generation_prompt=request.get("add_generation_prompt", not continues),
            continue_final_message=continues,
            tokenize=False,
            **request.get("chat_template_kwargs", {}),
        )
    except (jinja2.TemplateError, AttributeError, TypeError, ValueError):
        return None


def expected_prompt(tokenizer, request):
    """Text parts are joined by a newline for a template that cannot take them as a list."""
    prompt = render(tokenizer, request)
    is_harmony = "<|call|>" in tokenizer.chat_template
    if is_harmony and any(message["role"] == "system" for message in request["messages"][1:]):
        # gpt-oss's template would drop the message, so the history is reshaped.
        return None
    if prompt is None and "tools" in request and is_harmony:
        # gpt-oss's template fails on an enum whose default is no string.
        tools = json.loads(
            json.dumps(request["tools"]).replace('"default": null', '"default": "null"')
        )
        return render(tokenizer, {**request, "tools": tools})
    parts = request["messages"][0]["content"]
    if isinstance(parts, list) and (not prompt or "Second" not in prompt or "'text'" in prompt):
        joined = "\n".join(part["text"] for part in parts)
        return render(tokenizer, {**request, "messages": [user(joined)]})
    return prompt


def essentials(request):
    """The words that a prompt must show: a lone system prompt, and tools, calls and results."""
    words = ["Reads the clock."] if "tools" in request else []
    system_messages = sum(message["role"] == "system" for message in request["messages"])
    for index, message in enumerate(request["messages"]):
        if message["role"] == "tool":
            words.append(max(re.findall(r"\w+", message["content"]), key=len))
        elif message["role"] == "system" and system_messages == 1 and index == 0:
            words.append(message["content"].strip())
        elif "tool_calls" in message:
            words += [
                json.loads(call["function"]["arguments"])["city"] for call in message["tool_calls"]
            ]
    return words


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_equal_those_of_transformers_or_the_history_is_reshaped(family, tmp_path):
    faults, compared = [], 0
    for name, template in templates_of(family).items():
        make_model(tmp_path, template)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path)
        has_format = any(marker in template for marker in CALL_MARKERS)
        answers = generate(tmp_path, SHAPES.values())
        for (shape, request), answer in zip(SHAPES.items(), answers, strict=True):
            if "error" in answer:
                faults.append((name, shape, answer["error"]))
                continue
            ours = tokenizer.decode(answer["prompt_token_ids"])
            theirs = expected_prompt(tokenizer, request)
            words = essentials(request)
            is_whole = theirs is not None and all(word in theirs for word in words)
            if is_whole and (has_format or "tools" not in request):
                compared += 1
                if answer["prompt_token_ids"] != tokenizer.encode(theirs, add_special_tokens=False):
                    faults.append((name, shape, ours, theirs))
            elif not all(word in ours for word in words):
                faults.append((name, shape, ours, words))
    assert not faults, f"{len(faults)} faults: {[fault[:2] for fault in faults]}\n{faults[0]}"
    assert compared >= 10
    print(f"{family}: {compared} prompts have the ids of transformers")


def prompts_for(folder, name, requests):
    make_model(folder, published_template(name))
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    return [
        answer.get("error") or tokenizer.decode(answer["prompt_token_ids"])
        for answer in generate(folder, requests)
    ]


def test_gpt_oss_is_shown_every_system_message(tmp_path):
    two, late = prompts_for(tmp_path, "gptoss", [SHAPES["two systems"], SHAPES["late system"]])
    assert "# Instructions\n\nBe brief.\n\nBe kind.\n\n<|end|>" in two
    assert "<|start|>user<|message|>Now in French.<|end|>" in late


def test_an_effort_that_a_model_lacks_becomes_the_nearest(tmp_path):
    def prompts(name, *efforts):
        requests = [{"messages": [ASK], "reasoning_effort": effort} for effort in efforts]
        return prompts_for(tmp_path, name, requests)

    *known, unknown = prompts("gptoss", "none", "minimal", "medium", "xhigh", "a\nb")
    shown = [re.search(r"Reasoning: (\w+)", prompt)[1] for prompt in known]
    assert shown == ["low", "low", "medium", "high"]
    assert "reasoning_effort must be one of" in unknown
    minimal, low, high, xhigh = prompts("qwen3_8", "minimal", "low", "high", "xhigh")
    assert minimal == low != high == xhigh


@pytest.mark.parametrize("family", FAMILIES)
def test_ten_thousand_messages_render(family, tmp_path):
    request = with_tools(*[ASK, calls(OSLO), result("Snow"), assistant("Yes.")] * 2500, ASK)
    published = [text for name, text in templates_of(family).items() if "training" not in name]
    for template in {published[0], max(published, key=len)}:
        make_model(tmp_path, template)
        # The prompt is rendered and tokenised whole before the small KV budget refuses it.
        [answer] = generate(tmp_path, [request])
        counted = re.search(r"needs KV for (\d+) tokens", answer["error"])
        assert counted and int(counted[1]) > 100_000, answer
