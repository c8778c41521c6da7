"""Models of real shapes with random weights. Speed does not depend on what the weights are."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = {
    "8b": ("llama", 32, 4096, 14336, 32, 8, 128256),  # Llama-3.1-8B
    "1b": ("llama", 16, 2048, 8192, 32, 8, 128256),  # Llama-3.2-1B
    "0.5b": ("qwen2", 24, 896, 4864, 14, 2, 151936),  # Qwen2.5-0.5B
    "135m": ("llama", 30, 576, 1536, 9, 3, 49152),  # SmolLM2-135M
    "toy": ("llama", 2, 32, 64, 2, 1, 49152),
}


def random_model(shape: str, device: str, **changes: int) -> PreTrainedModel:
    """In bfloat16 on a GPU and float32 on a CPU. `changes` are to its config."""
    family, blocks, width, inner, heads, key_heads, vocabulary = SHAPES[shape]
    config = AutoConfig.for_model(
        family,
        num_hidden_layers=blocks,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        max_position_embeddings=131072,
    )
    config.update(changes)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32 if device == "cpu" else torch.bfloat16)
    return model.eval().requires_grad_(False)
