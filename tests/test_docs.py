"""Every example and every block of code in the docs."""

import difflib
import doctest
import itertools
import os
import re
import runpy
import shlex
import sys

import jax
import nbclient
import nbformat
import pytest

import jaxsgd
from jaxsgd.cli import main
from jaxsgd.config import names
from jaxsgd.config.settings import KEYS
from tests.support.processes import ROOT
from tests.support.training import import_nnx

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    monkeypatch.setattr(names, "_registered", {})
    namespace = {"__name__": "__main__"}
    for language, code in blocks(page):
        assert language in ("python", "sh", "diff", "text", "pycon")
        if language == "python":
            exec(code, namespace)
        elif language == "sh" and not code.startswith("python3 -m venv"):  # CI runs those two
            command = shlex.split(code.replace("\\\n", ""))
            assert command[:2] == ["python", "main.py"]
            assert main([*command[2:], "--config.steps=4"]) == 0
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_is_current_and_has_every_public_name():
    maker = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert maker["PAGE"].read_text("utf-8") == maker["page"](), "run docs/make_reference.py"
    assert sorted(itertools.chain(*maker["sections"]().values())) == sorted(jaxsgd.__all__)


class Checker(doctest.OutputChecker):
    """Where a scheme ranks or takes signs, rounding moves the error a little."""

    def check_output(self, want, got, optionflags):
        wanted, found = (re.fullmatch(r"error (\S+), (.*)\n", text) for text in (want, got))
        if wanted and found:
            return wanted[2] == found[2] and float(found[1]) == pytest.approx(float(wanted[1]), 0.3)
        return super().check_output(want, got, optionflags)


@pytest.mark.parametrize("name", jaxsgd.__all__)
def test_a_public_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(names, "_registered", {})
    given = {}
    exec("from jaxsgd import *; from jaxsgd.testing import check_scheme, try_scheme", given)
    exec("import jax, jax.numpy as jnp, numpy as np, optax", given)
    example = doctest.DocTestParser().get_doctest(given[name].__doc__, given, name, None, 0)
    assert example.examples
    assert not doctest.DocTestRunner(Checker(), optionflags=doctest.ELLIPSIS).run(example).failed


def test_every_key_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    assert set(KEYS) - set(re.findall(r"`(\w+)[`(]", text)) == set()


def test_the_diffs_are_those_of_the_examples():
    shown = re.findall(
        r"/(\w+\.py)\), from .*?/(\w+\.py)\):\n\n```diff\n(.*?)```",
        (ROOT / "docs/library.md").read_text(),
        re.S,
    )
    assert len(shown) == len(list(ROOT.glob("examples/with_*.py")))
    for new, old, diff in shown:
        sources = ((ROOT / "examples" / name).read_text().splitlines() for name in (old, new))
        lines = list(difflib.unified_diff(*sources, n=0))[2:]
        assert [line for line in lines if line[0] != "@" and line[1:]] == diff.splitlines()


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_fits_its_data(example, capsys, monkeypatch):
    if "nnx" in example.name:
        import_nnx()
    monkeypatch.setattr(jax.config, "update", lambda *_: None)  # the devices are there already
    runpy.run_path(str(example))
    assert float(capsys.readouterr().out) < 1e-4


def test_the_notebook_trains_plots_and_shows_a_progress_bar(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    notebook = nbformat.read(ROOT / "examples/colab.ipynb", as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import jax; jax.numpy.ones(2).sum()"))
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    kinds = [
        kind
        for cell in notebook.cells
        for out in cell.get("outputs", [])
        for kind in out.get("data", {})
    ]
    assert kinds.count("image/png") == 2
    assert kinds.count("application/vnd.jupyter.widget-view+json") == 3
    assert len(list(tmp_path.glob("runs/*/curves.png"))) == 3
