"""Small drafters with no weight at its starting value, random rows for them, and the loss written out plainly."""

import numpy as np
import torch
import torch.nn.functional as F

from ds_dflash.config.models import ResolvedLoss
from ds_dflash.data.rows.row import Row, draw_anchors
from ds_dflash.drafter.batch import make_batch
from ds_dflash.drafter.logits import FrozenHead
from ds_dflash.drafter.loss import Objective, Teacher
from ds_dflash.drafter.model import Drafter
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.slots import all_slots
from ds_dflash.training.metrics import round_starts

CPU = torch.device("cpu")
VARIANTS = {
    "dflash": {},
    "dflash2": {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 4},
    "dspark": {"markov_rank": 8, "sample_from_anchor": True},
}


def small_shape(variant="dflash", **changes):
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_layers": 2, "block_size": 4}
    heads = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 16, "max_positions": 16384}
    target = {"mask_token_id": 95, "target_layer_ids": (1, 3), "num_target_layers": 6}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    return DrafterShape(variant=variant, **sizes | heads | target | rope | VARIANTS[variant] | changes)


def random_row(rng, length, vocab=90):
    """A few conversations in which prompts and responses alternate."""
    starts = np.maximum.accumulate(np.arange(length) * (rng.random(length) < 3 / length))
    return Row(rng.integers(0, vocab, length), np.arange(length) - starts, np.cumsum(rng.random(length) < 0.08) % 3 < 2)


class Case:
    """A drafter, a row and all that a loss needs. Equal arguments give equal values, in any type and on any device."""

    def __init__(self, shape, loss=None, length=48, blocks=9, dtype=torch.float64, device=CPU, fp8=False):
        torch.manual_seed(0)
        rng = np.random.default_rng(1)
        self.shape, self.device, self.blocks = shape, device, blocks

        def put(values):
            return values.bfloat16().to(device, dtype)

        self.drafter = Drafter(shape)
        for parameter in self.drafter.parameters():
            parameter.data = put(parameter + torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.05))
        self.embedding = put(torch.randn(shape.vocab_size, shape.hidden_size)).cpu()
        self.head = put(torch.randn(shape.vocab_size, shape.hidden_size) / 5)
        self.features = put(torch.randn(len(shape.target_layer_ids), length, shape.hidden_size))
        self.loss = ResolvedLoss(**{"ce": 0, "kl": 0, "tv": 0, "gamma": 3.0, "top_k": 6, **(loss or {"ce": 1})})
        top = (3 * torch.randn(length, shape.vocab_size)).softmax(-1).topk(max(self.loss.teacher_width, 1))
        probs = top.values.to(device, torch.promote_types(dtype, torch.float32))
        self.teacher = Teacher(top.indices.to(device, torch.int32), probs) if self.loss.teacher_width else None
        self.objective = Objective(self.drafter, FrozenHead(self.head, fp8), self.loss)
        if self.loss.features:
            self.objective.feature_head.weight.data = put(torch.randn(shape.hidden_size, shape.hidden_size) / 9)
        self.row = random_row(rng, length)
        self.anchors, _ = draw_anchors(self.row, blocks, rng)

    def batch(self, slots=None, anchors=None, sparse=False):
        slots = slots or all_slots(self.blocks, self.shape.draft_tokens)
        anchors = self.anchors if anchors is None else np.array(anchors, dtype=np.int64)
        return make_batch(self.shape, self.row, anchors, slots, self.embedding, self.device, sparse)

    def hidden(self, batch):
        states = self.drafter(self.features, batch.embeddings, batch.positions, batch.masks, batch.keep)
        return states.unflatten(0, (-1, self.shape.draft_tokens))

    def gradient(self, loss):
        parts = torch.autograd.grad(loss, list(self.objective.parameters()))
        return torch.cat([part.flatten() for part in parts]).double().cpu()

    def fast(self, **options):
        """The trainer's loss and gradient."""
        loss = self.objective(self.features, self.teacher, self.batch(**options)).loss
        return loss.item(), self.gradient(loss)

    def plain(self, added=0.0):
        """The same from the definitions, a slot at a time, with all of its logits, plus an ``added`` term."""
        total, row = added, self.row
        for anchor, states in zip(self.anchors, self.hidden(self.batch()), strict=False):
            terms, smoothed = [], []
            for at, state in enumerate(states, anchor):
                if at + 1 == len(row.tokens) or not row.supervised[at + 1] or row.positions[at + 1] == 0:
                    break
                term, label_prob = self._slot(state, at)
                terms.append(term)
                smoothed.append(0.5 * label_prob + 0.5)
            for slot, term in enumerate(terms):
                dpace = sum(np.prod(smoothed[: last + 1]) for last in range(slot, len(terms)))
                total = total + term * (dpace if self.loss.weights == "dpace" else np.exp(-slot / self.loss.gamma))
        return total.item(), self.gradient(total)

    def _slot(self, state, at):
        loss, drafter, previous = self.loss, self.drafter, self.row.tokens[at]
        label = int(self.teacher.ids[at, 0] if loss.labels == "target" else self.row.tokens[at + 1])
        logits = self.head @ state
        if self.shape.variant == "dspark":
            code = drafter.markov_head.markov_w1.weight[previous]
            logits = logits + drafter.markov_head.markov_w2.weight @ code
        probs = logits.softmax(0)
        term, overlap = -(loss.ce or 0) * probs[label].log(), probs[label]
        if loss.kl or loss.tv:
            p, q = (
                torch.cat([top, 1 - top.sum()[None]]) for top in (self.teacher.probs[at], probs[self.teacher.ids[at]])
            )
            term = term + (loss.kl or 0) * (p * (p / q).log()).sum() + (loss.tv or 0) * (p - q).abs().sum() / 2
            overlap = torch.minimum(p, q).sum()
        if loss.features:
            guess, tapped = self.objective.feature_head(state / state.square().mean().sqrt()), self.features[-1, at]
            wanted = (tapped - tapped.mean()) / (tapped.var(correction=0) + 1e-5).sqrt()
            term = term + loss.features * F.mse_loss(guess, wanted)
        if self.shape.variant == "dflash2":
            selector = drafter.candidate_selector
            offered = logits.topk(self.shape.selector_top_k).indices.tolist()
            offered = offered if label in offered else [*offered[:-1], label]
            query = selector.predecessor_codebook[previous] * (selector.hidden_projection.weight @ state)
            scores = logits[offered] + selector.successor_codebook[offered] @ query
            term = term - (1 - loss.selector_soft) * scores.log_softmax(0)[offered.index(label)]
            for token, prob in zip(*(part[at] for part in self.teacher), strict=True) if loss.selector_soft else ():
                if token in offered:
                    term = term - loss.selector_soft * prob * scores.log_softmax(0)[offered.index(token)]
        if self.shape.variant == "dspark":
            confidence = drafter.confidence_head.proj(torch.cat([state, code]))[0].sigmoid()
            term = term + F.binary_cross_entropy(confidence, overlap.detach())
        return term, probs[label].item()


def newton_schulz_in_fp64(matrix, coefficients, steps, eps=None):
    """torch iterates in bf16, whose rounding it blows up wherever a gradient lacks full rank."""
    left, values, right = torch.linalg.svd(matrix.double() / matrix.double().norm(), full_matrices=False)
    for _ in range(steps):
        values = sum(factor * values**power for factor, power in zip(coefficients, (1, 3, 5), strict=True))
    return (left * values @ right).to(matrix.dtype)


def relative_error(found, expected):
    found, expected = (torch.as_tensor(value).detach().double().cpu() for value in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


def count_rounds(anchors, accepted):
    """The tokens and the rounds of decoding these responses."""
    return len(anchors), round_starts(anchors, accepted).sum()
