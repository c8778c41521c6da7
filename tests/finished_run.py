"""One small run with hostile text in it, which the tests of the run, the report and the server share."""

import json
from functools import cache

import yaml

from extract.prompts.sample import SAMPLE
from probing.pipeline.job import run

MARKUP = '</script><img src=x onerror="window.broken=1"><script>window.broken=1</script><!-- {{ 7*7 }} 🙂 zebra \u202e'
HOSTILE_ID = "=1+1<b>"
HOSTILE_DATASET = "_<i>$\\oops$</i>"
QUICK = {"evaluation": {"replicates": 100}, "shortcuts": {"replicates": 2}, "sae_training": {"steps": 30, "k": 8}}


def write_config(folder, model, data, **keys):
    config = folder / "config.yaml"
    config.write_text(yaml.safe_dump({"model": str(model), "data": list(map(str, data)), **QUICK, **keys}))
    return config


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@cache
def finished_run(model):
    """The run's result and its folder. Tests must not change either."""
    folder = model.parent / "finished"
    folder.mkdir()
    rows = [{"id": HOSTILE_ID, "text": MARKUP, "label": 1}, {"id": "long", "text": "word " * 3000, "label": 0}]
    rows += [{"id": f"note-{number}", "text": f"A note about number {number}.", "label": 0} for number in range(5)]
    hostile = write_rows(folder / "hostile.jsonl", [row | {"dataset": HOSTILE_DATASET} for row in rows])
    (folder / "meanings.json").write_text(
        json.dumps({number: f"<b>meaning {number}</b>" for number in range(0, 200, 2)})
    )
    data = [
        hostile,
        *(SAMPLE / f"{name}.jsonl" for name in ("support_chat", "tool_results", "homework", "rule_breaking")),
    ]
    studies = {
        "sweep": {"grid": [0.1], "layers": [1, 3]},
        "identity": True,
        "mitigations": {"methods": ["reweighting"]},
    }
    keys = {"sae_reads": ["turn_end", "max"], "report": {"descriptions": "meanings.json"}, **studies}
    return run(write_config(folder, model, data, **keys), folder / "out"), folder / "out"
