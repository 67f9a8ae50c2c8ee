"""Shapes of conversation for the chat template tests, as an OpenAI client sends them."""

import json

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Looks at the sky in a city, e.g. 'Tromsø' or \"東京\".",
            "parameters": {
                "type": "object",
                "properties": {
                    "city": {"type": "string", "description": "A <city> & its land"},
                    "days": {"type": "array", "items": {"type": "integer"}, "maxItems": 3},
                    "unit": {"type": "string", "enum": ["C", "F"], "default": None},
                    "step": {"type": "number", "minimum": 1e-07, "maximum": 2.0},
                    "brief": {"type": "boolean", "default": True},
                },
                "required": ["city"],
            },
        },
    },
    {
        "type": "function",
        "function": {
            "name": "get_time",
            "description": "Reads the clock.",
            "parameters": {"type": "object", "properties": {}},
        },
    },
]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calls(*arguments, text="", prefix="abcdefgh", **more):
    made = [
        {
            "id": f"{prefix}{index}",
            "type": "function",
            "function": {"name": "get_weather", "arguments": json.dumps(values)},
        }
        for index, values in enumerate(arguments)
    ]
    return assistant(text, tool_calls=made, **more)


def result(text, index=0, prefix="abcdefgh"):
    return {"role": "tool", "tool_call_id": f"{prefix}{index}", "content": text}


def chat(*messages, **fields):
    return {"messages": list(messages), **fields}


def with_tools(*messages, **fields):
    return chat(*messages, tools=TOOLS, **fields)


ASK = user("Is it cold?")
OSLO = {"city": "Oslo"}
NUMBERS = {"city": "Oslo", "step": 1e-05, "big": 1e22, "whole": 3.0, "brief": False, "unit": None}
NESTED = {"city": "Oslo", "days": [1, 2], "Zone": {"b": [{"x": 'é\n"q"'}], "a": 0.1}}
PARTS = [{"type": "text", "text": "First part. "}, {"type": "text", "text": "Second part."}]
LONG_ID = "call_0123456789abcdef0123456"

SHAPES = {
    "one message": chat(user("Hi")),
    "system": chat(system("Be brief."), user("Hi")),
    "three turns": chat(user("One"), assistant("Two"), user("Three"), assistant("Four"), ASK),
    "white space": chat(system(" Be brief.\n"), user("\n  Hi \t\n"), assistant(" Yes.\n\n"), ASK),
    "not ASCII": chat(user("Blåbær, 東京 🦀 e\u0301\u00a0\"q\" \\ 'r'")),
    "late system": chat(user("Hi"), assistant("Hello"), system("Now in French."), ASK),
    "two systems": chat(system("Be brief."), system("Be kind."), ASK),
    "two users": chat(user("Hi"), ASK),
    "greeting first": chat(system("Be brief."), assistant("Hello"), ASK),
    "empty reply": chat(user("Hi"), assistant(""), ASK),
    "text parts": chat(user(PARTS)),
    "reasoning": chat(user("Hi"), assistant("Hello", reasoning_content="Greet them."), ASK),
    "thinking on": chat(ASK, chat_template_kwargs={"enable_thinking": True}),
    "thinking off": chat(ASK, chat_template_kwargs={"enable_thinking": False}),
    "continued": chat(ASK, assistant("It is "), continue_final_message=True),
    "no generation prompt": chat(ASK, assistant("Yes."), add_generation_prompt=False),
    "tools": with_tools(ASK),
    "tools and system": with_tools(system("Be brief."), ASK),
    "a result": with_tools(ASK, calls(OSLO), result("Snowfall")),
    "two calls": with_tools(
        ASK, calls(OSLO, {"city": "Lima"}), result("Snowfall"), result("Sunshine", 1)
    ),
    "text, reasoning and a call": with_tools(
        ASK, calls(OSLO, text="I'll look.", reasoning_content="Use the tool."), result("Snowfall")
    ),
    "floats and constants": with_tools(ASK, calls(NUMBERS), result('{"degrees": -3.5}')),
    "nested arguments": with_tools(ASK, calls(NESTED), result("Snowfall")),
    "OpenAI's ids": with_tools(ASK, calls(OSLO, prefix=LONG_ID), result("Snowfall", 0, LONG_ID)),
    "a user after a result": with_tools(ASK, calls(OSLO), result("Snowfall"), user("Go on")),
    "a whole round": with_tools(
        ASK, calls(OSLO), result("Snowfall"), assistant("Yes."), user("Why?")
    ),
}
