"""Explain a detector's view of a new prompt, or of one in a cache."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from extract.cache.reader import Cache
from extract.errors import InputError, suggestion
from extract.prompts.prompt import PromptLike
from probing.shortcuts.attribution import SHOWN_FEATURES, Explanation
from probing.shortcuts.explainer import NO_SAE_ADVICE, Explainer

if TYPE_CHECKING:
    from probing.detector import Detector

SUGGESTED_AMONG = 5000


def explain_prompt(
    detector: "Detector", prompt: PromptLike, top: int = SHOWN_FEATURES, model: str | None = None, device: str = "auto"
) -> Explanation:
    """Run the detector's model and SAE on a prompt. `model` is another path to the same model."""
    explainer = _explainer_of(detector)
    extracted = detector.recipe.extractor(model, device)([prompt])
    if extracted.skipped:
        raise InputError(f"The model cannot take this prompt: {extracted.skipped[0]}")
    return explainer.explain(extracted.features[explainer.features], top)


def explain_cached(detector: "Detector", cache: Cache | str | Path, id: str, top: int = SHOWN_FEATURES) -> Explanation:
    """Explain the row with this id from its cached features, with no model, SAE weights or network."""
    explainer = _explainer_of(detector)
    cache = cache if isinstance(cache, Cache) else Cache(cache)
    if differences := cache.identity.differences(detector.recipe.identity):
        raise InputError(f"{cache.path} does not match the detector. In the cache, {'; '.join(differences)}.")
    ours, theirs = detector.recipe.manifest.features[explainer.features], cache.info(explainer.features)
    if ours.get("fingerprint") != theirs.get("fingerprint"):
        raise InputError(
            f"{explainer.features} in {cache.path} comes from another SAE than the detector's, so its features mean "
            "other things. Use a cache made with the detector's SAE, or explain the text with --prompt."
        )
    return explainer.explain(cache.features(explainer.features, rows=[_position(cache, str(id))]), top)


def _explainer_of(detector: "Detector") -> Explainer:
    if detector.explainer is None:
        raise InputError(f"This detector was trained on a cache with no SAE, so it cannot explain. {NO_SAE_ADVICE}")
    return detector.explainer


def _position(cache: Cache, id: str) -> int:
    for position in np.flatnonzero(cache.rows["id"] == id):
        return int(position)
    for reason in cache.skipped["reason"][cache.skipped["id"] == id]:
        raise InputError(f"{cache.path} has no features for {id!r}, which the model could not take: {reason}")
    raise InputError(f"{cache.path} has no row {id!r}. {suggestion(id, cache.rows['id'][:SUGGESTED_AMONG])}")
