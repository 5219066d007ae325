import os

import nbclient
import nbformat
import pytest

from tests.helpers import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def test_notebooks_share_their_setup_and_have_no_output():
    notebooks = [nbformat.read(path, 4) for path in NOTEBOOKS]
    assert len(notebooks) == 5
    assert all(notebook.cells[1:3] == notebooks[0].cells[1:3] for notebook in notebooks)
    assert not any(cell.get("outputs") for notebook in notebooks for cell in notebook.cells)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_at_demo_size_and_shows_a_picture(path, tmp_path):
    notebook = nbformat.read(path, 4)
    notebook.cells[1].source += "\nDEMO = True"
    client = nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}})
    client.execute(env=os.environ | {"PYTHONPATH": str(ROOT)})
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
