"""The bundled sample: model-written prompts, for demonstration only."""

from pathlib import Path

SAMPLE = Path(__file__).parent
"""The folder of its files, which any command takes as DATA."""
