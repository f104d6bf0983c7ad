"""Rewrite a pickle or joblib file of gpupca 18a8819 or 8121698 so that later releases open it.

Usage: python tools/upgrade_pickle.py OLD NEW

Run it with the gpupca that wrote OLD, where OLD loads: loading runs code from the file. Whatever
surrounds the estimators, such as a Pipeline, is kept. If OLD names classes of your own script, call
`upgrade(OLD, NEW)` from that script.
"""

import argparse
import pickle
import secrets
import sys
from contextlib import ExitStack
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import joblib
import numpy as np

import gpupca
from gpupca.backends import HOST
from gpupca.estimators.base import Estimator

COMMON = {"_schema", "_home", "_device_name"}
# The private attributes that a fit set in those two releases.
FIT_ATTRIBUTES = {
    "PCA": {"_kept"},
    "IncrementalPCA": {"_stream", "_solved"},
    "Whitening": {"_kept"},
    "ClassicalMDS": {"_kept", "_measures"},
    "KernelPCA": {"_kept", "_preimage"},
    "LinearAutoencoder": {"_trained", "_losses", "_steps", "_final_loss"},
    "Compressor": {"_model", "_rounding", "_metric", "_recall"},
}
VERSION = 2 if "Compressor" in gpupca.__all__ else 1


def upgrade(old, new):
    """Write the upgraded form of the file `old` to `new`, which must not exist."""
    if not hasattr(Estimator, "_fitted_schema"):
        raise ValueError("This gpupca is too new. Run the tool with the release that wrote OLD.")
    if Path(new).exists():
        raise FileExistsError(f"{new} exists. Choose another name, or remove it.")
    objects, dump = read(old)
    with ExitStack() as stack:
        stack.enter_context(patch.object(Estimator, "__getstate__", upgraded_state))
        for cls in (getattr(gpupca, name) for name in FIT_ATTRIBUTES if name in gpupca.__all__):
            stack.enter_context(patch.object(cls, "__module__", "gpupca"))
        try:
            with open(new, "wb") as file:
                for each in objects:
                    dump(each, file)
        except BaseException:
            Path(new).unlink(missing_ok=True)
            raise


def read(path):
    """Return the objects in the file, and the `dump` function of the library that wrote it."""
    libraries = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("joblib.numpy_pickle"):  # Raw array bytes follow.
                raise pickle.UnpicklingError
            libraries.add(module.partition(".")[0])
            return super().find_class(module, name)

    with open(path, "rb") as file:
        is_compressed, objects = file.peek(1)[:1] != pickle.PROTO, []
        try:
            while file.peek(1):
                objects.append(Unpickler(file).load())
        except pickle.UnpicklingError:
            return [joblib.load(path)], lambda each, to: joblib.dump(each, to, is_compressed)
    return objects, import_module("cloudpickle" if "cloudpickle" in libraries else "pickle").dump


def upgraded_state(estimator):
    """Return the state that docs/file-format.md describes under "Pickles"."""
    name = next(c.__name__ for c in type(estimator).__mro__ if c.__module__ == "gpupca")
    private = COMMON | FIT_ATTRIBUTES[name]
    state = {key: value for key, value in vars(estimator).items() if key not in private}
    if estimator._schema is None:
        return state
    values = stream_values(estimator) if name == "IncrementalPCA" else estimator._stored()
    if name == "KernelPCA":
        kernel = estimator._kept.kernel
        values |= {"kernel_params": kernel.parameters, "n_jobs": kernel.jobs}
    state["_gpupca_fit"] = {
        "version": VERSION,
        "columns": asdict(estimator._schema),
        "values": values,
        "library": estimator._home.xp.__name__.removeprefix("array_api_compat."),
        "array_device": estimator._home.name,
        "fit_device": getattr(estimator, "_device_name", "cpu"),
    }
    return state


def stream_values(estimator):
    stored = import_module("gpupca.model.stored" if VERSION == 2 else "gpupca.core.stored")
    stream = estimator._stream
    if VERSION == 2:
        base, base_ids = stream.inherited, stream.inherited_runs
        own, own_ids = stream.recent, stream.recent_runs
    else:  # Version 1 named the rows that came from a file or all_reduce, and no others.
        base, own = getattr(stream, "shared", None), getattr(stream, "own", stream)
        base_ids = tuple((name, 0, 1) for name in sorted(stream.lineage.includes)) if base else ()
        own_ids = ((secrets.token_hex(8), 0, own.count),) if own.count else ()
    if (matrix := own.all_rows()) is not None:
        own_values = row_values(matrix)
    else:
        own_values = stored.stored_summary(own.summary()) if own.count else None
    solved = getattr(estimator, "_solved", {}).items()
    return {
        "base": base and stored.stored_summary(base),
        "base_ids": base_ids,
        "own": own_values,
        "own_ids": own_ids,
        "solved": [{"k": key.n_components, **stored.stored_model(model)} for key, model in solved],
    }


def row_values(matrix):
    rows = HOST.put(matrix.reader.read(slice(None), slice(None)))
    if VERSION == 2:
        weights = matrix.weights and matrix.host_weights()
        return {**matrix.precision.stored(), "rows": rows, "weights": weights}
    narrow = rows.astype(matrix.precision.result)  # Version 1 buffered every dtype in float64.
    rows = narrow if np.array_equal(narrow, rows) else rows
    return {"precision": matrix.precision.name, "rows": rows, "weights": matrix.weights}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("old", metavar="OLD", help="a pickle, cloudpickle or joblib file")
    parser.add_argument("new", metavar="NEW", help="the file to write, in the same format")
    try:
        upgrade(**vars(parser.parse_args()))
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    except (AttributeError, ImportError) as error:
        sys.exit(
            f"{error}. Run the tool with the gpupca that wrote OLD, and with its other classes."
        )
