"""The loss: cross-entropy against the model's distribution, weighted by what a draft is worth.

With a frozen head W, the gradient of that cross-entropy at the head's input is pW - tW, where p is
the drafter's distribution and t the model's. Both terms are computed directly and in pieces, so no
logits are kept for a backward pass, and tW is computed once for all blocks that cover a token.
"""

from dataclasses import dataclass

import torch

from .target import Batch, Target

# A sharpened distribution says more than one token does, and still favours the greedy choice.
TEACHER_TEMPERATURE = 0.6
# After a sampled token that is not the greedy one, the rest of a block counts this much.
OFF_PATH_WEIGHT = 0.2
SAMPLED_VOCABULARY = 12288
LOGITS_AT_ONCE = 1 << 28


@dataclass
class Outcome:
    """The gradient at the drafter's output, and figures for the log."""

    gradient: torch.Tensor
    first_loss: torch.Tensor
    chain_length: torch.Tensor


def draw_distinct(weights: torch.Tensor, count: int) -> torch.Tensor:
    """Distinct places in each row, drawn by weight. Those of weight 0 are taken only to fill up."""
    races = weights / torch.empty_like(weights).exponential_().clamp_min(1e-20)
    return races.topk(count, sorted=False).indices.sort().values


def draft_values(chances: torch.Tensor) -> torch.Tensor:
    """How much of a block's expected accepted length rests on each draft (D-PACE's weights)."""
    reached = chances.cumprod(-1)
    return reached.sum(-1, keepdim=True) - reached.cumsum(-1) + reached


class Objective:
    """Holds the head, and how often each token occurs."""

    def __init__(self, target: Target, token_counts: torch.Tensor) -> None:
        self.softcap = getattr(target.config, "final_logit_softcapping", None)
        self.teacher_scale = 1.0 / (getattr(target.config, "logits_scaling", None) or 1.0)
        self.raw_head = target.head
        # Taking away the mean row changes no softmax, and leaves less for bfloat16 to round.
        self.head = target.head - target.head.mean(0)
        self.token_weights = (token_counts + 1.0) ** 0.75

    def sample_vocabulary(self, tokens: torch.Tensor) -> torch.Tensor:
        """The batch's tokens, and others drawn by their frequency."""
        weights = self.token_weights.index_fill(0, tokens.flatten(), torch.inf)
        return draw_distinct(weights, min(SAMPLED_VOCABULARY, len(weights)))

    def teach(
        self, final: torch.Tensor, vocabulary: torch.Tensor, head: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For each token, tW and the greedy choice's index in `vocabulary`."""
        teacher_head = self.raw_head[vocabulary] if self.softcap else head
        means = []
        choices = []
        for piece in final.split(LOGITS_AT_ONCE // len(head)):
            if self.softcap:
                logits = (piece @ teacher_head.T / self.softcap).tanh_()
                logits *= self.softcap / TEACHER_TEMPERATURE
            else:
                logits = (piece * (self.teacher_scale / TEACHER_TEMPERATURE)) @ teacher_head.T
            means.append(logits.softmax(-1) @ head)
            choices.append(logits.argmax(-1))
        return torch.cat(means), torch.cat(choices)

    def predict(
        self, hidden: torch.Tensor, labels: torch.Tensor, head: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For each draft, pW and the probability of its label."""
        rows = LOGITS_AT_ONCE // len(head)
        means = []
        chances = []
        for piece, piece_labels in zip(hidden.split(rows), labels.split(rows), strict=True):
            probabilities = (piece @ head.T).softmax(-1)
            means.append(probabilities @ head)
            chances.append(probabilities.gather(1, piece_labels[:, None])[:, 0])
        return torch.cat(means), torch.cat(chances).float()

    @torch.no_grad()
    def __call__(
        self,
        hidden: torch.Tensor,
        batch: Batch,
        anchors: torch.Tensor,
        smoothing: float,
        whole_vocabulary: bool,
    ) -> Outcome:
        """`smoothing` is the least chance that a draft is given of being right."""
        tokens = batch.rows.tokens
        rows, row_tokens = tokens.shape
        if whole_vocabulary:
            vocabulary = torch.arange(len(self.head), device=tokens.device)
        else:
            vocabulary = self.sample_vocabulary(tokens)
        head = self.head[vocabulary]
        teacher_means, choices = self.teach(batch.final.flatten(0, 1), vocabulary, head)

        # `places` has the index, among all rows' tokens, of the token that each draft stands for.
        steps = torch.arange(1, hidden.shape[2] + 1, device=tokens.device)
        columns = anchors[..., None] + steps
        row_starts = torch.arange(rows, device=tokens.device)[:, None, None] * row_tokens
        places = row_starts + columns.clamp_max(row_tokens - 1)
        expected_positions = batch.rows.positions.gather(1, anchors)[..., None] + steps
        is_real = batch.rows.positions.flatten()[places] == expected_positions
        is_real &= batch.rows.anchor_weights.gather(1, anchors)[..., None] > 0

        labels = choices[places - 1]
        means, chances = self.predict(hidden.flatten(0, 2), labels.flatten(), head)
        chances = chances.view_as(labels)
        strays = (vocabulary[labels] != tokens.flatten()[places]).float()
        path_weights = OFF_PATH_WEIGHT ** (strays.cumsum(-1) - strays)
        weights = draft_values((smoothing + (1.0 - smoothing) * chances) * is_real) * path_weights
        weights /= weights.sum().clamp_min(1.0)
        gradient = (means.view_as(hidden) - teacher_means[places - 1]) * weights[..., None]

        blocks = is_real[..., 0].sum().clamp_min(1)
        return Outcome(
            gradient=gradient.to(hidden.dtype),
            first_loss=-(chances[..., 0].clamp_min(1e-9).log() * is_real[..., 0]).sum() / blocks,
            chain_length=1.0 + (chances * is_real).cumprod(-1).sum() / blocks,
        )
