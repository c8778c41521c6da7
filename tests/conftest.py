import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from probing.cli.app import main

# The models are tiny and the workers many, so more threads only get in each other's way.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
# Tests compare in float32, which the default device would not be on a GPU machine.
if not os.environ.get("LODOPROBE_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@dataclass
class Finished:
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def lodo(capsys):
    """Run the command in this process."""

    def run(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            code = 0
        except SystemExit as stop:
            code = stop.code or 0
        return Finished(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def public_data():
    """Published datasets that are not ours to commit. Tests that need them skip without them."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data is absent")
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama with a chat template."""
    from tests.tiny import tiny_model_folder

    return tiny_model_folder(tmp_path_factory.mktemp("models") / "tiny-llama")
