"""Print Python and each requirement that users install, pinned to its bound in pyproject.toml."""

import tomllib
from pathlib import Path

# The first three hold the project's own tools, and the others need a GPU.
LEFT_OUT = {"test", "docs", "dev", "cupy-cuda12", "cupy-cuda13"}

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [group for name, group in project["optional-dependencies"].items() if name not in LEFT_OUT]
for group in [[f"python{project['requires-python']}"], project["dependencies"], *extras]:
    for requirement in group:
        name, bound = requirement.split(">=")
        print(f"{name}=={bound}")
