"""Compare actorlm's tool calls with those of transformers' greedy run, on real weights.

    python benches/tool_calls.py target/release/actorlm DEVICE [MODEL]

DEVICE is `cpu` or `cuda`. The model must write its calls between `<tool_call>` tags.
"""

import json
import re
import subprocess
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MAX_TOKENS = 200
Call = tuple[str, Any]


def tool(name: str, description: str, **types: str) -> dict[str, Any]:
    """A tool whose parameters are all required."""
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool("get_weather", "The weather in a city.", city="string"),
    tool("convert", "Converts money.", amount="number", source="string", target="string"),
    tool("send_email", "Sends an email.", to="string", subject="string", body="string"),
    tool("set_timer", "Starts a timer.", minutes="integer", repeat="boolean"),
    tool("add_items", "Adds items to the shopping list.", items="array"),
    tool("run_python", "Runs Python code.", code="string"),
]
CITIES = [
    "Oslo",
    "Lima",
    "Zürich",
    "東京",
    "Kraków",
    "Nairobi",
    "Reykjavík",
    "Perth",
    "Quito",
    "Hanoi",
]
FOODS = ["milk", "bread", "jalapeños", "rice", "tea", "apples", "eggs", "tofu", "salt", "crème"]
QUESTIONS = [
    "What is the weather in {city}?",
    "Is it warmer in {city} or in {other}? Check both.",
    "Do I need an umbrella in {city} today?",
    "Convert {number}.5 EUR to NOK.",
    "How many yen do I get for {number} dollars?",
    'Email ann@example.com that the "{city}" trip is off.',
    "Set a timer for {number} minutes, and make it repeat.",
    "Put {food} and {number} onions on my shopping list.",
    "Use Python to print the first {number} squares, one to a line.",
    "Check the weather in {city}, and add {food} to my list.",
    "Without any tool: name a dish with {food}.",
]


def conversations() -> list[list[dict[str, str]]]:
    """Each question with ten fillings."""
    fillings = [
        {"city": city, "other": CITIES[index - 1], "food": FOODS[index], "number": 3 + 7 * index}
        for index, city in enumerate(CITIES)
    ]
    texts = [question.format(**filling) for question in QUESTIONS for filling in fillings]
    return [[{"role": "user", "content": text}] for text in texts]


def spelled_calls(text: str) -> list[Call]:
    """The calls in a reply's raw text, read without actorlm."""
    calls = []
    for body in re.findall(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL):
        try:
            call = json.loads(body, strict=False)
            arguments = call.get("arguments", {})
            is_text = isinstance(arguments, str)
            calls.append((call["name"], json.loads(arguments) if is_text else arguments))
        except (ValueError, KeyError):
            calls.append(("unreadable", body))
    return calls


def main() -> None:
    """Print how many replies are parsed whole, and how many agree."""
    program, device = sys.argv[1:3]
    name = sys.argv[3] if sys.argv[3:] else "ibm-granite/granite-4.0-350m"
    chats = conversations()
    lines = [{"messages": chat, "tools": TOOLS, "max_tokens": MAX_TOKENS} for chat in chats]
    flags = ["--model", name, "--device", device, "--kv-budget", "2GiB", "--input", "-"]
    requests = "\n".join(map(json.dumps, lines))
    output = subprocess.check_output([program, "generate", *flags], input=requests, text=True)

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    calls = parsed = same = 0
    for chat, answer in zip(chats, map(json.loads, output.splitlines()), strict=True):
        prompt = tokenizer.apply_chat_template(
            chat, tools=TOOLS, add_generation_prompt=True, return_tensors="pt"
        ).to(device)
        tokens = model.generate(**prompt, do_sample=False, max_new_tokens=MAX_TOKENS)
        theirs = spelled_calls(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :]))
        ours = [(call["name"], call["arguments"]) for call in answer.get("tool_calls", [])]
        spelled = spelled_calls(tokenizer.decode(answer["token_ids"]))
        calls += len(ours)
        parsed += ours == spelled
        same += ours == theirs
        if not ours == spelled == theirs:
            print(chat[0]["content"], ours, spelled, theirs, sep="\n  ", file=sys.stderr)
    counts = {"prompts": len(chats), "calls": calls, "all_parsed": parsed, "same_calls": same}
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
