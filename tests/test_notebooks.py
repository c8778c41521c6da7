import shutil
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]


def test_the_notebooks_run_and_show_tables_and_figures(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("LODO_MODEL", str(tiny_model))
    shutil.copytree(ROOT / "configs" / "outcomes", tmp_path / "configs" / "outcomes")
    (folder := tmp_path / "notebooks").mkdir()
    notebooks = [nbformat.read(path, 4) for path in sorted((ROOT / "notebooks").glob("*.ipynb"))]
    sources = [[cell for cell in notebook.cells if cell.cell_type == "code"] for notebook in notebooks]
    assert len(sources) == 3 and not any(cell.outputs for cells in sources for cell in cells)

    # One kernel pays for the imports once. Its names are cleared between the notebooks.
    cells = [
        [nbformat.v4.new_code_cell(text) for text in ["%reset -f", *(cell.source for cell in each)]] for each in sources
    ]
    joined = nbformat.v4.new_notebook(cells=[cell for each in cells for cell in each])
    NotebookClient(joined, timeout=600, resources={"metadata": {"path": folder}}).execute()
    for start, each in zip([0, len(cells[0]), len(cells[0]) + len(cells[1])], cells, strict=True):
        outputs = [output for cell in joined.cells[start : start + len(each)] for output in cell.outputs]
        assert {"text/html", "image/png"} <= {kind for output in outputs for kind in output.get("data", {})}
    report = (folder / "runs" / "attention" / "report.html").read_text()
    assert all(caption in report for caption in ("attn/aap by head", "at least once in k replies"))
