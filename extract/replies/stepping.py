"""Steps of `generate` that copy no keys or values. In a large batch, those copies take longer than the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ATTENTION_NAME = "lodoprobe_grouped_sdpa"
SPARE_TOKENS = 64
# cuDNN's kernel plans anew for every sequence length, which is every step.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class RoomyLayer(DynamicLayer):
    """A layer of the key-value cache that writes new tokens into spare room, where the stock one copies all so far."""

    def __init__(self, stock: DynamicLayer) -> None:
        self.__dict__.update(vars(stock))
        self._room = [stock.keys, stock.values]

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        """Append (rows, heads, tokens, width) keys and values, and return all of them."""
        start = self.get_seq_length()
        stop = start + key_states.shape[2]
        if stop > self._room[0].shape[2]:
            self._room = [torch.nn.functional.pad(held, (0, 0, 0, stop - start + SPARE_TOKENS)) for held in self._room]
        for room, new in zip(self._room, (key_states, value_states), strict=True):
            room[:, :, start:stop] = new
        self.keys, self.values = (room[:, :, :stop] for room in self._room)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """Keep, or repeat, these rows."""
        stop = self.get_seq_length()
        self._room = [room.index_select(0, beam_idx.to(room.device)) for room in self._room]
        self.keys, self.values = (room[:, :, :stop] for room in self._room)


def make_roomy(cache: Any) -> None:
    """Replace the plain layers of a filled cache. Sliding and recurrent layers stay as they are."""
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[index] = RoomyLayer(layer)


@contextmanager
def grouped_attention(model: Any) -> Iterator[None]:
    """Give a model that shares key heads, and runs on SDPA, a one-token step that does not repeat them."""
    config = model.config.get_text_config()
    own = config._attn_implementation
    shares_heads = (getattr(config, "num_key_value_heads", None) or torch.inf) < getattr(
        config, "num_attention_heads", 0
    )
    if own == "sdpa" and shares_heads and model.is_backend_compatible():
        AttentionInterface.register(ATTENTION_NAME, _attend)
        AttentionMaskInterface.register(ATTENTION_NAME, sdpa_mask)
        config._attn_implementation = ATTENTION_NAME
    try:
        with sdpa_kernel(_KERNELS):
            yield
    finally:
        config._attn_implementation = own


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """The heads that share a key head stand in for tokens of one head. Query is (rows, heads, tokens, width)."""
    rows, heads, tokens, width = query.shape
    if tokens > 1 or attention_mask is None or attention_mask.shape[1] > 1 or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    grouped = query.reshape(rows, key.shape[1], -1, width)
    mixed = torch.nn.functional.scaled_dot_product_attention(
        grouped, key, value, attention_mask, scale=options.get("scaling")
    )
    return mixed.reshape(rows, 1, heads, -1), None
