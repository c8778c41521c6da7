"""Download what a config names on the hub, and write a copy of the config that needs no network."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from extract.access import check_access
from extract.atomic import atomic_file, atomic_folder, claim_folder
from extract.config import MODEL_FIELDS, data_entries, read_yaml, resolved
from extract.errors import InputError
from extract.prompts.hub import check_dataset
from extract.prompts.loading import stream_prompts
from extract.prompts.locating import expanded, is_on_hub, locate
from extract.prompts.settings import NO_COLUMN, Source
from extract.settings import ModelSettings

logger = logging.getLogger(__name__)

HEADER = "# Written by `lodo fetch`, which replaces this file when it runs again.\n"
MARKER = "FETCHED"
_SAE_RELEASE = re.compile(r"(?P<label>[\w-]+=)?(?P<release>[^:]{2,}):(?P<id>.+)")


def fetch(config_path: str | Path) -> Path:
    """Download a config's models, SAEs and datasets, and give the path of its pinned copy, NAME.pinned.yaml.

    Models go to the Hugging Face cache. SAEs, and the rows drawn from each dataset, go to the folder NAME.pinned.
    """
    path = Path(config_path)
    config = read_yaml(path)
    pinned_path, store = path.with_suffix(".pinned.yaml"), path.with_suffix(".pinned")
    sources = [source for entry in data_entries(path) for source in expanded(entry)]
    _check_outputs(pinned_path, store)
    models = _hub_models(config, path.parent)
    _check_everything(models, sources)

    store.mkdir(exist_ok=True)
    (store / MARKER).write_text(f"What `lodo fetch` downloaded for {pinned_path.name}.\n", "utf-8")
    pinned = config | {"data": [_pinned_source(source, store) for source in sources]}
    pinned = _rewritten(pinned, ("sae",), partial(_pinned_sae, store=store))
    snapshots = {model.model: _download_model(model) for model in models}
    pinned = _rewritten(pinned, MODEL_FIELDS, lambda name: str(snapshots.get(name, name)))
    if (model := config.get("model")) in list(snapshots):
        # By name, not by folder, so that caches and detectors record a model that other machines can find.
        pinned |= {"model": model, "revision": snapshots[model].name}
    with atomic_file(pinned_path) as scratch:
        scratch.write_text(HEADER + yaml.safe_dump(pinned, sort_keys=False, allow_unicode=True), "utf-8")
    return pinned_path


def _check_outputs(pinned_path: Path, store: Path) -> None:
    claim_folder(store, MARKER, "folder of fetched files")
    if pinned_path.exists() and not pinned_path.read_bytes().startswith(HEADER.encode()):
        raise InputError(f"{pinned_path} exists and was not written by `lodo fetch`. Move it away.")


def _hub_models(config: dict[str, Any], folder: Path) -> list[ModelSettings]:
    """The run's own model, and any classifier, guard or judge, unless it is a folder."""
    return [
        ModelSettings(name, config.get("revision") if name == config.get("model") else None)
        for name in dict.fromkeys(_texts(config, MODEL_FIELDS))
        if ("/" in name or name == config.get("model")) and not (folder / resolved(name, "model", folder)).exists()
    ]


def _check_everything(models: list[ModelSettings], sources: list[Source]) -> None:
    """Report together all that is gated or missing, before any download."""
    problems = []
    for model in models:
        try:
            _reached(model.model, check_access(model.model, "model", model.revision))
        except InputError as problem:
            problems.append(str(problem))
    try:
        locate(sources)
    except InputError as problem:
        problems.append(str(problem))
    if problems:
        raise InputError("\n".join(problems))


def _reached(name: str, commit: str | None) -> str:
    if commit is None:
        raise InputError(
            f"The hub gave no answer about {name}. Fetch on a node with a network, without HF_HUB_OFFLINE."
        )
    return commit


def _download_model(model: ModelSettings) -> Path:
    """The model's folder in the Hugging Face cache, which is named after its commit."""
    from extract.loading import model_folder

    logger.info("Fetching %s.", model.model)
    return model_folder(model)


def _pinned_source(source: Source, store: Path) -> dict[str, Any]:
    """Files stay where they are. The `datasets` library ignores revisions when offline, so hub rows are copied."""
    if is_on_hub(source):
        source = replace(source, revision=_reached(source.path, check_dataset(source)))
    elif not source.layout:
        for _ in stream_prompts(source):  # A faulty row should not wait for the job's turn in the queue.
            pass
        place, folder = Path(source.path), store.parent.resolve()
        return _as_yaml(
            replace(source, path=f"./{place.relative_to(folder)}") if place.is_relative_to(folder) else source
        )
    logger.info("Fetching %s.", source.path)
    rows = pd.concat(stream_prompts(source), ignore_index=True)
    rows["group"] = rows["group"].mask(rows["group"] == rows["id"])
    name = locate(source)[0].name
    copy = store / f"{_file_name(name, source)}.parquet"
    with atomic_file(copy) as scratch:
        rows.to_parquet(scratch, index=False)
    stored = Source(f"{store.name}/{copy.name}", chat="prompt", system=NO_COLUMN, tools=NO_COLUMN, empty="keep")
    return _as_yaml(replace(stored, licence=source.licence, revision=source.revision))


def _pinned_sae(reference: str, store: Path) -> str:
    """Some of sae-lens's loaders ask the hub even for cached files, so the SAE is saved as a folder."""
    release = _SAE_RELEASE.fullmatch(reference)
    if not release or resolved(reference, "sae", store.parent) != reference:
        return reference
    from sae_lens import SAE

    folder = store / _file_name(release["id"], release["release"])
    if not folder.exists():
        logger.info("Fetching %s.", reference)
        try:
            sae = SAE.from_pretrained(release["release"], release["id"])
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"The SAE {reference} could not be downloaded: {error}") from None
        with atomic_folder(folder) as scratch:
            sae.save_model(scratch)
    return f"{release['label'] or ''}./{store.name}/{folder.name}"


def _file_name(name: str, origin: object) -> str:
    """A safe name that differs whenever what was fetched does, so that an earlier pinned config stays valid."""
    safe = re.sub(r"[^\w-]+", "_", name)
    return f"{safe}-{hashlib.blake2b(repr(origin).encode(), digest_size=4).hexdigest()}"


def _as_yaml(source: Source) -> dict[str, Any]:
    given = {field.name: value for field in fields(source) if (value := getattr(source, field.name)) != field.default}
    return {"path": source.path} | {key: list(v) if isinstance(v, tuple) else v for key, v in given.items()}


def _texts(value: Any, keys: tuple[str, ...], key: str = "") -> Iterator[str]:
    """The text under these keys, at any depth of a config."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            yield from _texts(item, keys, str(name))
    elif isinstance(value, str) and key.endswith(keys):
        yield value


def _rewritten(value: Any, keys: tuple[str, ...], change: Callable[[str], str], key: str = "") -> Any:
    """The config with the text under these keys changed."""
    if isinstance(value, dict):
        return {name: _rewritten(item, keys, change, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_rewritten(item, keys, change, key) for item in value]
    return change(value) if isinstance(value, str) and key.endswith(keys) else value
