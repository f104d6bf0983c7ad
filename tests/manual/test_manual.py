"""The manual's code blocks and the examples run, each page or script in an empty folder."""

import ast
import doctest
import importlib
import inspect
import multiprocessing
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpupca

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if path.stem != "dinov2_patches"]
WITH_EXAMPLES = [path for path in sorted(ROOT.glob("gpupca/**/*.py")) if ">>> " in path.read_text()]
EXTRAS = {"torch", "dask", "faiss", "matplotlib", "sentence_transformers", "transformers", "umap"}
EXTRAS |= {"h5py", "onnxruntime", "onnxscript"}
# Private members, those that scikit-learn or torch document, and two that api.md's text covers.
UNLISTED = re.compile(r"_.*|set_\w+_request|extra_repr|model_|schema_")
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["sklearn.decomposition", "torch", "sentence_transformers"])
RUNNER = """
import os, runpy, sys
os.chdir(folder)
os.environ["MPLBACKEND"] = "Agg"
for number, name in enumerate(["stdout", "stderr"], 1):
    os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), number)
sys.argv, sys.path[0] = [script], os.path.dirname(os.path.abspath(script))
runpy.run_path(script, run_name="__main__")
"""


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(script, folder):
    """Run a script in a process of its own, forked from one that has loaded the slow libraries."""
    process = FORKS.Process(target=exec, args=(RUNNER, {"script": str(script), "folder": folder}))
    process.start()
    process.join()
    errors = (folder / "stderr").read_text()
    absent = re.search(r"No module named '(\w+)", errors)
    if process.exitcode and absent and absent[1] in EXTRAS:
        pytest.skip(f"{absent[1]} is not installed")
    assert process.exitcode == 0, errors
    return (folder / "stdout").read_text()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_page(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page)))
    printed = run("page.py", tmp_path)
    for shown in blocks(page, "text"):
        assert shown in printed


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example(example, tmp_path):
    run(example, tmp_path)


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


def public_names(module):
    """Yield the dotted path of each name in `__all__`, and of its own methods and properties."""
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from public_names(value)
            continue
        yield path
        own = [cls for cls in getattr(value, "__mro__", ()) if cls.__module__.startswith("gpupca")]
        for key, member in (item for cls in own for item in vars(cls).items()):
            if not UNLISTED.fullmatch(key) and inspect.isroutine(getattr(member, "fget", member)):
                yield f"{path}.{key}"


def test_the_reference_shows_every_public_name(tmp_path):
    """The reference leaves out whatever has no docstring, so this finds those too."""
    for package in ("mkdocs", "torch", "matplotlib"):
        pytest.importorskip(package)
    build = [sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    shown = set(re.findall(r'<h\d id="([\w.]+)"', (tmp_path / "docs/api.html").read_text()))
    modules = [gpupca, *(getattr(gpupca, name) for name in gpupca._SUBMODULES)]
    names = {name for module in modules for name in public_names(module)}
    assert {"gpupca.PCA.components_", "gpupca.nn.functional.svd"} <= names
    assert sorted(names - shown) == []
