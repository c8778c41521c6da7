import numpy as np
import pytest

from extract.defaults import default_features, detector_layers
from tests.extract.plain import PROMPTS, extractor_for, relative_error, residuals
from tests.tiny import CHATML, random_model, tiny_model_folder

AWKWARD = [
    [{"role": "system", "content": "Answer the question and tell me a short story about the weather."}],
    [{"role": "system", "content": "Answer the question."}, {"role": "user", "content": ""}],
    "What is the weather in the report? Please summarise the following email.",
]


def slow_window(tokens, encoded):
    spans = [span for span in encoded.spans if span.role != "system"] or encoded.spans
    turns = [tokens[start:stop] for _, start, stop in spans] or [tokens[-1:]]
    return np.max([turn[first : first + 8].mean(0) for turn in turns for first in range(max(len(turn) - 7, 1))], 0)


@pytest.mark.parametrize(("family", "template"), [("llama", CHATML), ("qwen3_5", CHATML), ("gpt2", None)])
def test_window_and_opening_equal_a_loop_over_each_prompt_alone(family, template, tmp_path):
    prompts = [*PROMPTS, *AWKWARD, *([""] if template else [])]
    names = ["resid/1/window", "resid/2/window", "resid/2/opening"]
    extractor = extractor_for(tiny_model_folder(tmp_path, family, template), names, batch_tokens=300)
    features, stock = extractor(prompts).features, random_model(family)
    for row, encoded in enumerate(extractor.model.chat.encode(prompts)):
        alone = residuals(stock, encoded.ids)
        alone /= np.sqrt(np.square(alone).mean(axis=-1, keepdims=True))
        slow = slow_window(alone[1], encoded), slow_window(alone[2], encoded), alone[2, encoded.turn_end :].mean(0)
        for name, expected in zip(names, slow, strict=True):
            assert relative_error(features[name][row], expected) < 1e-4, (name, row)


@pytest.mark.parametrize("blocks", [1, 2, 6, 30, 80])
def test_default_features_exist_at_any_depth_and_include_the_papers(blocks):
    names = default_features(blocks, 64)
    assert len(set(names)) == len(names)
    assert f"resid/{blocks - 1}/turn_end" in names
    assert all(0 <= layer < blocks for layer in detector_layers(blocks))


def test_default_features_of_an_8b_model_take_under_150_kb_a_prompt(tiny_model):
    reads = extractor_for(tiny_model, [f"resid/1/{name.split('/')[2]}" for name in default_features(32, 4096)]).reads
    bytes_per_value = {read.name.split("/")[2]: read.row_bytes(1000, 2) / read.info["width"] for read in reads}
    assert sum(4096 * bytes_per_value[name.split("/")[2]] for name in default_features(32, 4096)) < 150_000
