"""Reads that average over short runs of tokens. The default detector is built on them."""

import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor
from torch.nn.functional import rms_norm

from extract.cache.layout import ranges, starts_of
from extract.chat import Encoded
from extract.packing import Batch
from extract.reads.activations import pool, tap_at
from extract.reads.read import Read, Tensors

if TYPE_CHECKING:
    from extract.loading import Model

NORM_EPSILON = 1e-12


class Window(Read):
    """Each coordinate's largest mean over 8 consecutive tokens of a turn, each scaled to unit root mean square.

    System turns are passed over unless the prompt has nothing else. A turn of under 8 tokens is one window.
    """

    longest = 8

    def tokens(self, prompt: Encoded) -> Sequence[tuple[int, int]]:
        spans = [span for span in prompt.spans if span.role != "system"] or prompt.spans
        return [(start, stop) for _, start, stop in spans] or [(len(prompt.ids) - 1, len(prompt.ids))]

    def take(self, value: Tensor, batch: Batch) -> Tensors:
        layout = cache(lambda: self._layout(batch))

        def array(part: str) -> Tensor:
            return batch.tensor((type(self), part), value.device, lambda: layout()[part])

        tokens = rms_norm(value[array("slots")].float(), value.shape[-1:], eps=NORM_EPSILON)
        means = pool(tokens, array("members"), array("window_edges"), maximum=False, fused=batch.fused)
        return {"values": pool(means, array("windows"), array("prompt_edges"), maximum=True, fused=batch.fused)}

    def _layout(self, batch: Batch) -> dict[str, np.ndarray]:
        """The slots that are read, which of them each distinct window holds, and which windows each prompt has."""
        spans = [(number, *span) for number, prompt in enumerate(batch.prompts) for span in self.tokens(prompt)]
        owner, start, stop = np.array(spans).T
        length = np.minimum(stop - start, self.longest)
        count = stop - start - length + 1
        first, length = ranges(batch.edges[owner] + start, count), np.repeat(length, count)
        # A slot fixes all that comes before it, so prompts with a common prefix have its windows in common.
        identity = batch.slots[first + length - 1] * (length.max() + 1) + length
        _, distinct, windows = np.unique(identity, return_index=True, return_inverse=True)
        members = batch.slots[ranges(first[distinct], length[distinct])]
        used = np.bincount(members) > 0
        return {
            "slots": np.flatnonzero(used),
            "members": (np.cumsum(used) - 1)[members],
            "window_edges": starts_of(length[distinct]),
            "windows": windows,
            "prompt_edges": starts_of(np.bincount(np.repeat(owner, count))),
        }


class Opening(Window):
    """The mean of one window: the template's tokens from `turn_end` up to the reply, where the model prepares it."""

    longest = np.iinfo(np.int32).max

    def tokens(self, prompt: Encoded) -> Sequence[tuple[int, int]]:
        return [(prompt.turn_end, len(prompt.ids))]


def parse(name: str, model: "Model") -> Read | None:
    """The read for a name such as resid/14/window or resid/14/opening."""
    if not (match := re.fullmatch(r"(resid|attn_out|mlp_out)/(\d+)/(window|opening)", name)):
        return None
    kind = Window if match[3] == "window" else Opening
    return kind(name, [tap_at(match[1], int(match[2]), model.shape)], {"width": model.shape.width})
