"""What a model with a recurrent state computes again, with Qwen3.5's published template."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from conftest import Server
from conversations import assistant, system, user
from test_templates import make_model, published_template
from transformers import PreTrainedTokenizerFast

SYSTEM = system("You answer in few words, and say so when you do not know. " * 8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen35")
    make_model(folder, published_template("qwen3_5_think"), "qwen35-dense")
    end = PreTrainedTokenizerFast.from_pretrained(folder).convert_tokens_to_ids("<|im_end|>")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    return folder


def test_a_turn_computes_little_more_than_what_changed(model):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    letters = dict.fromkeys(map(str, tokenizer.convert_tokens_to_ids(list("abcdefgh"))), 100)
    messages, computed, excesses = [SYSTEM], [], []
    with Server(model=str(model)) as server:
        completions = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").chat.completions
        for turn in range(20):
            messages.append(user("And then? " * (1 + turn % 7)))
            reply = completions.create(
                model="any",
                messages=messages,
                max_tokens=100 + turn,
                logit_bias=letters,
                extra_body={"return_token_ids": True},
            )
            prompt = reply.prompt_token_ids
            changed = len(prompt) - len(os.path.commonprefix([prompt, computed]))
            excesses.append(len(prompt) - reply.usage.prompt_tokens_details.cached_tokens - changed)
            computed = prompt + reply.choices[0].token_ids
            reasoning = reply.choices[0].message.reasoning_content
            assert len(reasoning) >= 100 and tokenizer.decode(prompt).count("<think>") == 1
            messages.append(assistant(f"Step {turn}.", reasoning_content=reasoning))
    print(f"tokens computed beyond those that changed: {excesses}")
    assert min(excesses) >= 0 and max(excesses) <= 64


def test_256_sessions_compute_their_system_prompt_once(model):
    def computed_for(index):
        usage = completions.create(
            model="any", messages=[SYSTEM, user(f"{index:03}?")], max_tokens=1
        ).usage
        return usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens

    with Server(model=str(model)) as server, ThreadPoolExecutor(256) as pool:
        completions = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").chat.completions
        *others, most = sorted(pool.map(computed_for, range(256)))
    print(f"one session computed {most} tokens, and the others at most {others[-1]}")
    assert most > len(SYSTEM["content"]) and others[-1] <= 64
