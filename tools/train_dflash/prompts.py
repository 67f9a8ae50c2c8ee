"""Makes an endless, varied stream of prompts, from templates and from the model's own output."""

import random
import re
import tomllib
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoTokenizer

from .generation import Line

# The id of a request in which the model writes the user's turn.
WRITTEN_PROMPT = "prompt"
WRITING_SHARE = 0.42
PASSAGE_SHARE = 0.1
FOLLOW_UP_SHARE = 0.06
SYSTEM_SHARE = 0.08
KEPT_REPLIES = 4096
SLOT = re.compile(r"<(\w+)>")
# These words mark the kinds of benches/prompts/held_out.jsonl.
HELD_OUT = re.compile(
    r"\b(e-?mails?|letter to|cover letter|itinerar\w+|trip|vacation|recipes?|troubleshoot\w*"
    r"|not working|won't (start|turn)|role-?play\w*|pretend|act as|compare|comparison|versus|vs"
    r"|differences? between|advertis\w+|slogans?|product description|interview\w*|what if"
    r"|attractions|sightseeing|travel plans?|ingredients"
    r"|what would happen|debug\w*|bugs?|code review|quiz\w*|speech|toast)\b",
    re.IGNORECASE,
)


class PromptMaker:
    """One thread draws prompts while another adds output, so they share only deques."""

    def __init__(self, model: str, seed: int) -> None:
        self.chance = random.Random(seed)
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        text = Path(__file__).with_name("templates.toml").read_text(encoding="utf-8")
        self.slots = {
            name: lines.strip().split("\n") for name, lines in tomllib.loads(text).items()
        }
        for name, lines in self.slots.items():
            self.slots[name] = [choice.strip() for line in lines for choice in line.split(" | ")]
        # The vocabulary's whole words reach far more subjects than any list of topics.
        pieces = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        words = [piece[1:] for piece in pieces if re.fullmatch(r" [A-Za-z][a-z]{4,}", piece)]
        self.slots["word"] = words or self.slots["topic"]
        self.slots["number"] = [str(number) for number in range(2, 200)]
        marked = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": "MARKER"}], tokenize=False
        )
        self.before_user_turn = marked[: marked.index("MARKER")]
        self.written: deque[str] = deque(maxlen=KEPT_REPLIES)
        self.replies: deque[tuple[str, str]] = deque(maxlen=KEPT_REPLIES)

    def fill(self, template: str) -> str:
        """Replace each `<slot>` with one of its choices, which may have slots too."""
        return SLOT.sub(lambda slot: self.fill(self.chance.choice(self.slots[slot[1]])), template)

    def add_written_prompt(self, output: Line) -> None:
        """Queue a user's turn that the model wrote, if it is whole."""
        turn = self.tokenizer.decode(output["prompt_token_ids"], skip_special_tokens=False)
        text = (turn.removeprefix(self.before_user_turn) + output["text"]).strip()
        if output["finish_reason"] == "stop" and len(text) > 15:
            self.written.append(text)

    def add_reply(self, output: Line) -> None:
        """Keep a reply to a first turn, as a passage or to be followed up."""
        if isinstance(output["id"], list) and len(output["text"]) > 200:
            self.replies.append((output["id"][0], output["text"]))

    def writing_request(self) -> Line:
        """Has the model go on from the start of a user's turn."""
        text = self.before_user_turn + self.fill("<opening>").replace("<>", "").strip()
        return {
            "id": WRITTEN_PROMPT,
            "token_ids": self.tokenizer.encode(text, add_special_tokens=False),
            "temperature": 0.9,
            "min_p": 0.01,
            "max_tokens": 128,
            "return_token_ids": True,
        }

    def turns(self) -> list[str]:
        """A conversation that ends with the user's turn."""
        draw = self.chance.random()
        if self.replies and draw < PASSAGE_SHARE:
            passage = self.replies.pop()[1][: self.chance.randrange(200, 1000)]
            passage = passage[: passage.rfind(".") + 1] or passage
            parts = [self.fill("<about_passage>"), passage]
            return ["\n\n".join(parts if self.chance.random() < 0.7 else parts[::-1])]
        if self.replies and draw < PASSAGE_SHARE + FOLLOW_UP_SHARE:
            return [*self.replies.pop(), self.fill("<follow_up>")]
        if self.written:
            return [self.written.pop()]
        return [" ".join(self.fill("<before> <task> <after>").replace("<>", "").split())]

    def __iter__(self) -> Iterator[Line]:
        while True:
            if self.chance.random() < WRITING_SHARE:
                yield self.writing_request()
                continue
            turns = self.turns()
            if HELD_OUT.search(turns[-1]):
                continue
            messages = [
                {"role": "assistant" if index % 2 else "user", "content": turn}
                for index, turn in enumerate(turns)
            ]
            if self.chance.random() < SYSTEM_SHARE:
                messages.insert(0, {"role": "system", "content": self.fill("<system>")})
            # The id comes back with the reply, and so brings a first turn to `add_reply`.
            yield {"id": turns if len(turns) == 1 else "later turn", "messages": messages}
