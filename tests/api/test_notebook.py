"""A real kernel: the summary, the progress bar and the stop button."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.checks import ids

SAVE = """
import datasets, hfx
datasets.enable_progress_bars()
data = datasets.Dataset.from_dict({"id": range(1000)})
hfx.save(datasets.DatasetDict({"train": data, "<b>": data}), OUT, num_shards=4)
"""
INTERRUPT = """
import os, signal
def rows():
    for n in range(10**9):
        if n == 5000:
            os.kill(os.getpid(), signal.SIGINT)
        yield {"id": -n}
hfx.save(datasets.IterableDataset.from_generator(rows), OUT, split="train")
"""


@pytest.mark.slow
def test_a_cell_shows_progress_then_a_summary_and_can_be_interrupted(out, monkeypatch):
    monkeypatch.delenv("HF_DATASETS_DISABLE_PROGRESS_BARS")
    cells = [nbformat.v4.new_code_cell(code) for code in (f"OUT = {str(out)!r}", SAVE, INTERRUPT)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, timeout=300, allow_errors=True).execute()
    *before, result = notebook.cells[1].outputs
    assert "Writing" in str(before)
    html = result["data"]["text/html"]
    assert (html.count("<rect"), html.count("<svg")) == (8, 2)
    for shown in ("1,000", "&lt;b&gt;", "load_dataset rejects", f"load_dataset(&quot;{out}&quot;)"):
        assert shown in html
    assert notebook.cells[2].outputs[-1]["ename"] == "KeyboardInterrupt"
    assert ids(out)["train"] == list(range(1000))
