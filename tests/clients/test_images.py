"""Images through published chat templates, and from OpenAI's and Anthropic's clients."""

import base64
import json
import re
import shutil

import anthropic
import openai
import pytest
from conftest import ROOT, Server
from test_templates import generate, render, templates_of
from transformers import AutoTokenizer

MODEL = ROOT / "tests/fixtures/vision-gemma4"
DATA = base64.b64encode((ROOT / "tests/fixtures/images/small.png").read_bytes()).decode()
URL = f"data:image/png;base64,{DATA}"
IMAGE = {"type": "image_url", "image_url": {"url": URL}}
MARKER = "<|image|>"


def text(words):
    return {"type": "text", "text": words}


def message(role, *parts):
    return {"role": role, "content": list(parts)}


CONVERSATIONS = [
    [message("user", IMAGE, text("What is this?"))],
    [message("user", text("Compare"), IMAGE, text("with"), IMAGE)],
    [message("user", IMAGE)],
    [
        message("user", IMAGE, text("What is this?")),
        message("assistant", text("A house.")),
        message("user", text("And this?"), IMAGE),
    ],
]


def in_transformers_spelling(messages):
    return json.loads(json.dumps(messages).replace(json.dumps(IMAGE), '{"type": "image"}'))


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "idefics3", "smolvlm"])
def test_published_templates_place_images_as_in_transformers(family, tmp_path):
    templates = templates_of(family)
    assert templates
    shutil.copytree(MODEL, tmp_path, dirs_exist_ok=True)
    for name, template in templates.items():
        with_own_marker = re.sub("<start_of_image>|<image>", MARKER, template)
        (tmp_path / "chat_template.jinja").write_text(with_own_marker)
        tokenizer = AutoTokenizer.from_pretrained(tmp_path)
        answers = generate(tmp_path, [{"messages": messages} for messages in CONVERSATIONS])
        for messages, answer in zip(CONVERSATIONS, answers, strict=True):
            assert "error" not in answer, (name, answer)
            expanded = tokenizer.decode(answer["prompt_token_ids"])
            ours = re.sub(r"<\|image>(<\|image\|>)+<image\|>", MARKER, expanded)
            assert ours == render(tokenizer, {"messages": in_transformers_spelling(messages)}), name


def test_both_sdks_get_one_answer_about_an_image():
    with Server(model=str(MODEL)) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        chat = client.chat.completions.create(
            model="any", messages=CONVERSATIONS[0], max_tokens=16, temperature=0
        )
        parts = [
            {"type": "input_image", "image_url": URL, "detail": "auto"},
            {"type": "input_text", "text": "What is this?"},
        ]
        response = client.responses.create(
            model="any", input=[message("user", *parts)], max_output_tokens=16, temperature=0
        )
        stored = client.responses.input_items.list(response.id).data[0].content[0]
        source = {"type": "base64", "media_type": "image/png", "data": DATA}
        reply = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
            model="any",
            messages=[message("user", {"type": "image", "source": source}, text("What is this?"))],
            max_tokens=16,
            extra_body={"temperature": 0},
        )
    assert chat.choices[0].message.content == response.output_text == reply.content[0].text
    assert chat.usage.prompt_tokens > 60
    assert stored.image_url == URL
