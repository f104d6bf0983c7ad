"""The manual's code blocks and the examples run, each page or script in an empty folder."""

import ast
import doctest
import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpupca

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if path.stem != "dinov2_patches"]
WITH_TRANSFORMERS = [path for path in EXAMPLES if "from transformers import" in path.read_text()]
WITH_EXAMPLES = [path for path in sorted(ROOT.glob("gpupca/**/*.py")) if ">>> " in path.read_text()]
EXTRAS = {"torch", "dask", "faiss", "matplotlib", "sentence_transformers", "transformers", "umap"}
EXTRAS |= {"h5py", "onnxruntime", "onnxscript"}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(script, folder):
    environment = {**os.environ, "MPLBACKEND": "Agg"}
    done = subprocess.run(
        [sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True
    )
    absent = re.search(r"No module named '(\w+)", done.stderr)
    if done.returncode and absent and absent[1] in EXTRAS:
        pytest.skip(f"{absent[1]} is not installed")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_page(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page)))
    run("page.py", tmp_path)


@pytest.mark.parametrize(
    "example", [path for path in EXAMPLES if path not in WITH_TRANSFORMERS], ids=lambda p: p.name
)
def test_example(example, tmp_path):
    run(example, tmp_path)


def test_examples_with_transformers(tmp_path):
    """They share a process, because importing that package takes most of their time."""
    calls = [f"runpy.run_path({str(path)!r}, run_name='__main__')" for path in WITH_TRANSFORMERS]
    steps = [f"with torch.enable_grad(): {call}" for call in calls]  # A script may turn it off.
    (tmp_path / "all.py").write_text("\n".join(["import runpy, torch", *steps]))
    run("all.py", tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_architecture_names_files_that_exist():
    paths = re.findall(r"`(\w+/[a-z_/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(paths) > 10
    assert [p for p in paths if not ((ROOT / p).exists() or (ROOT / "gpupca" / p).exists())] == []


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: str(path.relative_to(ROOT)))
def test_docstring_examples(path):
    if path.parent.name == "nn":
        pytest.importorskip("torch")
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    # `doctest.testmod` would pass over the estimators, whose `__module__` is "gpupca".
    names, runner = vars(importlib.import_module(name)), doctest.DocTestRunner()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            text = ast.get_docstring(node) or ""
            runner.run(doctest.DocTestParser().get_doctest(text, names, name, str(path), 0))
    results = runner.summarize()
    assert (results.failed, results.attempted) == (0, path.read_text().count(">>> "))


@pytest.mark.parametrize("name", gpupca.__all__)
def test_a_public_name_has_an_example(name):
    assert ">>> " in getattr(gpupca, name).__doc__


@pytest.mark.parametrize(
    "name", ["PCA", "IncrementalPCA", "Whitening", "KernelPCA", "ClassicalMDS", "LinearAutoencoder"]
)
def test_every_public_member_has_a_docstring(name):
    own = [
        vars(cls) for cls in getattr(gpupca, name).__mro__ if cls.__module__.startswith("gpupca")
    ]
    members = {key: value for each in own for key, value in each.items() if key[0] != "_"}
    documented = (property, type(lambda: None))
    assert [k for k, v in members.items() if isinstance(v, documented) and not v.__doc__] == []


def test_the_reference_lists_every_public_name():
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    reference = (ROOT / "docs/api.md").read_text()
    modules = [gpupca, gpupca.nn, gpupca.select, gpupca.plot, gpupca.export]
    names = {name for module in modules for name in module.__all__}
    for estimator in filter(inspect.isclass, (getattr(gpupca, name) for name in gpupca.__all__)):
        names |= {name for name in dir(estimator) if re.fullmatch(r"[^_].*_", name)}
    assert [name for name in names if not re.search(rf"\b{name}\b", reference)] == []
