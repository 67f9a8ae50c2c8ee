"""The `train` step. Every schedule follows the clock, so the run ends on time on any machine."""

import math
import sys
import time
import traceback
from argparse import Namespace

import torch

from .masks import TILE
from .model import HEAD_DIM, Drafter, Shape
from .objective import Objective, Outcome, draw_distinct
from .optimiser import Optimiser
from .packing import pack
from .target import Pool, Target, best_device

# actorlm uses no longer block, and loads no matrix of another width.
MAX_BLOCK_SIZE = 16
WIDTH_MULTIPLE = 16
WARM_UP_STEPS = 100
# The learning rate falls to zero over this last share of the time.
DECAY_SHARE = 0.8
# Until this last share of the time, the softmax covers only a sample of the vocabulary.
WHOLE_VOCABULARY_SHARE = 0.12
# As this falls, the loss moves from every draft to those that are likely to be reached.
FIRST_SMOOTHING = 0.5
LAST_SMOOTHING = 0.2
TAP_DEPTHS = (0.04, 0.45, 0.8, 1.0)
REPORT_SECONDS = 10
SAVE_SECONDS = 60


def choose_shape(flags: Namespace, target: Target, token_counts: torch.Tensor) -> Shape:
    """The drafter's sizes, from the flags and the model."""
    vocab_size, hidden_size = target.embedding.shape
    # Engines disagree on whether the last layer's tap is normed, so it is never used.
    deepest = target.config.num_hidden_layers - 2
    taps = sorted(set(flags.taps or (round(depth * deepest) for depth in TAP_DEPTHS)))
    if taps[0] < 0 or taps[-1] > deepest:
        sys.exit(f"error: --taps must be from 0 to {deepest}")
    heads = max(hidden_size // HEAD_DIM, 1)
    # Layers whose KV has the shape of the model's share its page tables in actorlm, which is faster.
    kv_heads = flags.kv_heads or math.gcd(heads, target.first_layer_kv_heads())
    if heads % kv_heads:
        sys.exit(f"error: --kv-heads must divide the {heads} heads")
    return Shape(
        hidden_size=hidden_size,
        mlp_size=flags.mlp_size or max(round(3.5 * hidden_size / 256), 1) * 256,
        layers=flags.layers,
        heads=heads,
        kv_heads=kv_heads,
        block_size=flags.block_size,
        # The first token that the data lacks is usually a reserved one.
        mask_token=int(token_counts.argmin()),
        taps=taps,
        target_layers=target.config.num_hidden_layers,
        vocab_size=vocab_size,
        max_positions=target.config.max_position_embeddings,
    )


class Trainer:
    """The drafter, with all that one step needs."""

    def __init__(self, flags: Namespace) -> None:
        self.flags = flags
        device = best_device()
        data = pack(flags.data, flags.row_tokens, device)
        self.target = Target(flags.model, device, torch.bfloat16)
        vocab_size = len(self.target.head)
        if data.tokens.max() >= vocab_size:
            sys.exit("error: the data has tokens that the model lacks; use one --model for both")
        token_counts = torch.bincount(data.tokens.flatten(), minlength=vocab_size)
        shape = choose_shape(flags, self.target, token_counts)
        self.objective = Objective(self.target, token_counts)
        self.pool = Pool(self.target, data, shape.taps, flags.rows)
        self.pool.refresh()
        self.drafter = Drafter(shape).to(device)
        sample = self.pool.taps[: min(flags.rows, 8)].flatten(0, 1)
        self.drafter.calibrate(sample, self.target.embedding, self.objective.head)
        self.optimiser = Optimiser(self.drafter.parameters())
        self.steps = 0
        parameters = sum(parameter.numel() for parameter in self.drafter.parameters())
        print(f"{len(data):,} rows; {parameters:,} parameters; {shape}", file=sys.stderr)

    def backward(self, progress: float) -> Outcome:
        """Compute the gradients of one batch. `progress` runs from 0 to 1."""
        if self.steps % self.flags.reuse == 0:
            self.pool.refresh()
        batch = self.pool.draw()
        rows = batch.rows
        anchors = draw_distinct(rows.anchor_weights, self.flags.anchors)
        hidden = self.drafter(
            batch.taps, rows.tokens, rows.positions, anchors, self.target.embedding
        )
        smoothing = FIRST_SMOOTHING + progress * (LAST_SMOOTHING - FIRST_SMOOTHING)
        outcome = self.objective(
            hidden, batch, anchors, smoothing, progress > 1.0 - WHOLE_VOCABULARY_SHARE
        )
        hidden.backward(outcome.gradient)
        return outcome

    def step(self, progress: float) -> Outcome:
        """Train on one batch."""
        outcome = self.backward(progress)
        self.steps += 1
        share = min(self.steps / WARM_UP_STEPS, (1.0 - progress) / DECAY_SHARE, 1.0)
        self.optimiser.step(self.flags.learning_rate * share)
        return outcome

    def compile(self) -> None:
        """Compile, and go on without if that fails, as it does where there is no C compiler."""
        self.target.compile()
        self.drafter.compile_layers()
        try:
            self.backward(0.0)
        except Exception:  # noqa: BLE001
            traceback.print_exc()
            print("warning: compiling failed, so training will be slower", file=sys.stderr)
            torch.compiler.set_stance("force_eager")
            self.drafter.uses_flex = False
        self.optimiser.drop_gradients()

    def report(self, outcomes: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Log the means since the last report."""
        loss, chain = (torch.stack(values).mean().item() for values in zip(*outcomes, strict=True))
        print(
            f"{time.monotonic() - self.flags.started:4.0f} s: step {self.steps:,}, "
            f"epoch {self.pool.rows_read / len(self.pool.data):.2f}, "
            f"first draft's loss {loss:.3f}, sampled length {chain:.3f}",
            file=sys.stderr,
        )


def run(flags: Namespace) -> None:
    """Train until the time is up, and save along the way."""
    if not 2 <= flags.block_size <= MAX_BLOCK_SIZE:
        sys.exit(f"error: --block-size must be from 2 to {MAX_BLOCK_SIZE}")
    if flags.mlp_size and flags.mlp_size % WIDTH_MULTIPLE:
        sys.exit(f"error: --mlp-size must divide by {WIDTH_MULTIPLE}")
    if flags.anchors > flags.row_tokens:
        sys.exit("error: --anchors must not exceed --row-tokens")
    compiles = torch.cuda.is_available() and not flags.no_compile
    if compiles and (flags.row_tokens % TILE or flags.anchors * flags.block_size % TILE):
        sys.exit(f"error: --row-tokens and --anchors times --block-size must divide by {TILE}")
    if any((flags.out / name).exists() for name in ("config.json", "model.safetensors")):
        # This ends the run unless they are an earlier drafter's, so that no model is overwritten.
        Shape.load(flags.out)
    flags.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(flags.seed)
    trainer = Trainer(flags)
    if compiles:
        trainer.compile()

    begun = time.monotonic()
    deadline = flags.started + flags.seconds
    if begun >= deadline:
        sys.exit(f"error: starting took {begun - flags.started:.0f} s; raise --seconds")
    print(f"{begun - flags.started:4.0f} s: ready", file=sys.stderr)
    next_report = begun + REPORT_SECONDS
    next_save = begun + SAVE_SECONDS
    figures = []
    while (now := time.monotonic()) < deadline:
        outcome = trainer.step((now - begun) / (deadline - begun))
        figures.append((outcome.first_loss, outcome.chain_length))
        if now > next_report:
            trainer.report(figures)
            figures.clear()
            next_report = now + REPORT_SECONDS
        if now > next_save:
            trainer.drafter.save(flags.out)
            next_save = now + SAVE_SECONDS
    trainer.drafter.save(flags.out)
    if figures:
        trainer.report(figures)
    print(f"{flags.out}: {trainer.steps:,} steps of {flags.rows * flags.anchors:,} blocks")
