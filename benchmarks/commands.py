"""Each command against a short scikit-learn script that does the same, start-up included.

    python benchmarks/commands.py [--only reduce fit] [--rounds 3]

The scripts load their input whole and check nothing. The one for `report` draws two plots, and
measures neither recall nor held-out likelihood. Files are in the page cache.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import joblib
import numpy as np
import sklearn.decomposition
from data import decaying
from measure import describe_machine

import gpupca
from gpupca.cli.commands import SAMPLE

LOAD = """
import sys, joblib, numpy as np
path, k = sys.argv[1], int(sys.argv[2])
def rows():
    if path.endswith(".npy"):
        return np.load(path)
    import pandas
    return pandas.read_csv(path)
"""
FIT = "from sklearn.decomposition import PCA\nX = rows()\npca = PCA(k).fit(X)\n"
SAVE = "np.save('out/scores.npy', pca.transform(X))"
# Each command has its arguments, and the script that follows LOAD.
COMMANDS = {
    "demo": ("", FIT + SAVE),
    "reduce": ("{path} -k {k} -o out/scores.npy", FIT + SAVE),
    "fit": ("{path} -k {k} -o out/model.safetensors", FIT + "joblib.dump(pca, 'out/model')"),
    "transform": (
        "{path}.safetensors {path} -o out/scores.npy",
        "pca, X = joblib.load(path + '.joblib'), rows()\n" + SAVE,
    ),
    "compare": (
        "{path}.safetensors {path}.safetensors",
        "from scipy.linalg import subspace_angles\n"
        "print(subspace_angles(*(joblib.load(path + '.joblib').components_.T for _ in 'ab')))",
    ),
    "report": (
        "{path} -k {k} -o out/report.html",
        FIT + "from matplotlib.figure import Figure\n"
        "left, right = (figure := Figure()).subplots(1, 2)\n"
        "left.plot(pca.explained_variance_ratio_)\n"
        "right.scatter(*pca.transform(X)[:20_000, :2].T)\n"
        "figure.savefig('out/report.png')",
    ),
}
# Each input has its rows, columns and k, and the commands that read it.
INPUTS = {
    "small.npy": (4000, 384, 64, ["reduce", "fit", "transform", "compare", "report"]),
    "table.csv": (200_000, 30, 5, ["reduce", "report"]),
    "large.npy": (300_000, 768, 128, ["reduce", "fit", "transform"]),
}


def write_input(path, rows, width, k):
    """Write the rows, and beside them each library's model."""
    X = decaying(rows, width)
    if path.suffix == ".csv":
        header = ",".join(f"x{index}" for index in range(width))
        np.savetxt(path, X, "%.7g", ",", header=header, comments="")
        return
    np.save(path, X)
    gpupca.PCA(k).fit(X[:20_000]).save(f"{path}.safetensors")
    joblib.dump(sklearn.decomposition.PCA(k).fit(X[:20_000]), f"{path}.joblib")


def seconds(arguments, folder):
    """Run Python with an empty output folder. It may cache bytecode, as an installation does."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    (folder / "out").mkdir()
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    command = [sys.executable, *arguments]
    subprocess.run(command, cwd=folder, env=variables, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def compare(command, path, k, work, folder, rounds):
    options, script = COMMANDS[command]
    words = (word.format(path=path, k=k) for word in options.split())
    both = ["-m", "gpupca", command, *words], ["-c", LOAD + script, str(path), str(k)]
    times = [[seconds(arguments, folder) for arguments in both] for _ in range(rounds)]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    print(f"| `{command}` | {work} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=list(COMMANDS), default=list(COMMANDS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    describe_machine("numpy", "scikit-learn", "pandas", "ml_dtypes")
    print("| Command | Input | gpupca (s) | Script (s) | Speed |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seconds(["-m", "gpupca", "demo"], folder)
        if "demo" in args.only:
            compare("demo", SAMPLE, 128, "1,200 x 384, k = 128", folder, args.rounds)
        for file_name, (rows, width, k, commands) in INPUTS.items():
            if chosen := [command for command in commands if command in args.only]:
                write_input(path := folder / file_name, rows, width, k)
            for command in chosen:
                work = f"{rows:,} x {width} {path.suffix}, k = {k}"
                compare(command, path, k, work, folder, args.rounds)


if __name__ == "__main__":
    main()
