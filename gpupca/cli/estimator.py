"""Turn a command's options into an estimator, and fit it to files."""

from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone

from gpupca.backends import HOST
from gpupca.cli.parser import CODE_INTEGERS
from gpupca.cli.scores import fingerprint
from gpupca.compress.compressor import Compressor
from gpupca.estimators.incremental import IncrementalPCA
from gpupca.estimators.pca import PCA
from gpupca.estimators.storage import load
from gpupca.io.dataset import Dataset
from gpupca.io.shard import listing

Fittable: TypeAlias = PCA | IncrementalPCA | Compressor
_PCA_PARAMETERS = ["center", "normalize", "standardize", "whiten", "ddof", "svd_solver", "tol"]
_PCA_PARAMETERS += ["iterated_power"]
_CODE_PARAMETERS = {"recall", "max_bytes", "metric", "rescore"}
_IN_MEMORY_BYTES = 2**27  # Any machine can spare this much.
_GPU_START_SECONDS = 2.0  # assumed for torch and CUDA; a CPU build of torch took 1.4 s to load
# Codes may clip this often in a sample of new rows. Normal scores clip 0.7% of int4 and 5% of int2.
_MAX_CLIPPED, _CLIPPING_ROWS = {"int8": 0.01, "int4": 0.05, "int2": 0.15}, 1000


def load_model(path: Path) -> Any:
    return load(path).set_params(device=None).set_output(transform="default")


def load_fit(path: Path) -> Fittable:
    if not isinstance(model := load_model(path), Fittable):
        raise ValueError(f"{path} holds a {type(model).__name__}. Pass a model that `fit` saved.")
    return model


def device_for(asked: str, dataset: Dataset, kernel_rows: int = 0) -> str | None:
    """Return the estimator's `device`, which for "auto" is None if the CPU would be done sooner.

    The cost is that of a fit, or of products with the training rows of a kernel if they are more.
    The files' sizes stand in for a count of their rows, which may take a pass.
    """
    if asked != "auto":
        return asked
    entries = sum(path.stat().st_size for path in dataset.paths) // dataset.dtype.itemsize
    side, costs = min(dataset.width, entries // dataset.width), HOST.costs
    seconds = entries * max(side, kernel_rows) * costs.single + costs.eigh(side)
    return asked if seconds > _GPU_START_SECONDS else None


def matching(dataset: Dataset, model: Any, path: Path | str) -> Dataset:
    """Return the rows with the columns of a model in its order, refusing any other columns."""
    fitted, given, first = model.schema_, dataset.feature_names, dataset.paths[0]
    # A DataFrame's labels 0, 1, 2 are not feature names, but a file has them as text.
    names = fitted.labels if set(fitted.labels or ()) == set(given or [""]) else fitted.names
    if not (names and given):
        if dataset.width != fitted.width:
            held = f"{first} has {dataset.width} columns"
            raise ValueError(f"{held}, where the model {path} has {fitted.width}. Check both.")
        return dataset
    if missing := sorted(set(names) - set(given)):
        raise ValueError(f"{first} lacks the columns {listing(missing)} of the model {path}.")
    if extra := sorted(set(given) - set(names)):
        raise ValueError(f"The model {path} lacks {listing(extra)}. Name them in --keep or --drop.")
    for shard in dataset.shards:
        shard.columns = list(names) if shard.is_table else shard.columns
    return replace(dataset, feature_names=list(names))


@dataclass(frozen=True)
class FitSpec:
    """An estimator that is not fitted yet, and how its scores are then to be rotated."""

    estimator: PCA | Compressor
    rotation: str | None
    reference: Fittable | None

    @classmethod
    def from_args(cls, args: Namespace, updated: Fittable | None = None) -> "FitSpec":
        """Read the options. A model to update, or else to align with, gives those left out."""
        reference = args.align and load_fit(args.align)
        if args.rotate and reference:
            raise ValueError("--rotate and --align each set the rotation. Pass one of them.")
        if updated and not (args.rotate or reference) and _is_rotated(updated):
            reference = updated
        template, given = updated or reference, _given_parameters(args)
        has_codes = names_codes(args.dtype) or given.keys() & _CODE_PARAMETERS
        kind: Any = Compressor if has_codes or isinstance(template, Compressor) else PCA
        if kind is Compressor:
            if not all(isinstance(model, Compressor | None) for model in (updated, reference)):
                raise ValueError("The earlier model gives no codes. Fit them without it.")
            given = _code_parameters(args, given)
        elif args.cosine:
            given |= {"center": False, "normalize": True}
        # Scores that are to match earlier ones keep their number, and codes keep their kind.
        fixed: dict[str, Any] = {"n_components": reference.n_components_} if reference else {}
        if isinstance(template, Compressor):
            fixed |= {"dtype": template.dtype_, "metric": template.metric}
            fixed |= {name: getattr(template, name) for name in _CODE_PARAMETERS if updated}
        for name in (name for name in fixed if given.get(name, fixed[name]) != fixed[name]):
            held = f"The scores must match the earlier model's, whose {name} is {fixed[name]}"
            raise ValueError(f"{held}. Leave out {flag_of(name)}, or fit anew.")
        earlier = template.get_params() if template and kind is PCA else {}
        defaults = {name: earlier[name] for name in earlier.keys() & PCA().get_params().keys()}
        estimator = kind(**defaults | given | fixed | {"device": args.device})
        return cls(estimator, args.rotate, reference)

    def is_met_by(self, model: Fittable) -> bool:
        """Tell whether the options ask for nothing that this model does not have already."""
        if self.rotation or (self.reference and fingerprint(self.reference) != fingerprint(model)):
            return False
        asked, own = self.estimator.get_params(), model.get_params()
        if self.reference:
            del own["n_components"]  # An alignment asks for the count that a fraction came to.
        del own["device"]
        return self.gives_codes or all(asked.get(name, own[name]) == own[name] for name in own)

    @property
    def gives_codes(self) -> bool:
        return isinstance(self.estimator, Compressor)

    def matching(self, dataset: Dataset) -> Dataset:
        """Return the rows with the columns of any model that they are to be aligned with."""
        return matching(dataset, self.reference, "to align with") if self.reference else dataset

    def fit(self, dataset: Dataset) -> Any:
        rows, weights = rows_to_fit(dataset)
        return self.rotated(clone(self.estimator).fit(rows, sample_weight=weights), rows, dataset)

    def rotated(self, model: Any, rows: Any, new: Dataset) -> Any:
        """Return the model with its rotation. ITQ reads `rows`, and `new` must suit the codes."""
        if self.reference is None:
            return model if self.rotation is None else model.rotate(self.rotation, rows)
        model = model.align(self.reference)
        if isinstance(model, Compressor) and model.dtype_ in _MAX_CLIPPED and new.shards:
            scores = np.concatenate(list(model.project(new.sample(_CLIPPING_ROWS))))
            decoded = model._quantizer.dequantize(HOST, model._quantizer.levels(HOST, scores))
            clipped = np.mean(abs(decoded - scores) * model.scale_ > 0.51)  # over half a step
            if clipped > _MAX_CLIPPED[model.dtype_]:
                raise ValueError(
                    f"{clipped:.0%} of the new rows' {model.dtype_} codes would clip at the "
                    "earlier model's scale. Fit all the files without --update or --align, and "
                    "write new codes."
                )
        return model


class _NamedRows(np.ndarray[Any, Any]):
    """An array with the names of its columns, which `PCA.fit` records."""

    feature_names: list[str] | None = None


def rows_to_fit(dataset: Dataset) -> tuple[Any, NDArray[Any] | None]:
    """Return few rows as one array with their weights, and any others as batches."""
    # Wide data is smaller than the p x p matrix that batches would be summed into.
    size, width = dataset.dtype.itemsize, dataset.width
    most = max(_IN_MEMORY_BYTES, min(size * width**2, HOST.free_memory() // 4)) // (size * width)
    # One array of several dtypes would hide which rows carry the rounding of the coarser.
    if (dataset.max_rows or 0) > most or len(dataset.dtypes) > 1:
        return replace(dataset, task="fitting"), None
    values, count, weights = np.empty((dataset.max_rows or most, width), dataset.dtype), 0, []
    for batch in dataset.batches():
        if count + len(batch.values) > most:  # Text shows its length only as it is read.
            return replace(dataset, task="fitting"), None
        values[count : (count := count + len(batch.values))] = batch.values
        weights += [] if batch.weights is None else [batch.weights]
    if count < 2:
        raise ValueError(f"A fit needs at least 2 rows, and {dataset.paths[0]} gave {count}.")
    rows = values[:count].view(_NamedRows)
    rows.feature_names = dataset.feature_names
    return rows, np.concatenate(weights) if weights else None


def names_codes(dtype: str | list[str] | None) -> bool:
    return isinstance(dtype, list) or dtype in CODE_INTEGERS


def _is_rotated(model: Fittable) -> bool:
    return isinstance(model, Compressor) or getattr(model, "rotation_", None) is not None


def flag_of(name: str) -> str:
    return {"n_components": "-k", "center": "--no-center"}.get(name, f"--{name.replace('_', '-')}")


def _given_parameters(args: Namespace) -> dict[str, Any]:
    """Return the estimators' parameters that the options give, and none that they leave out."""
    names = (*_PCA_PARAMETERS, *_CODE_PARAMETERS, "n_components")
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _code_parameters(args: Namespace, given: dict[str, Any]) -> dict[str, Any]:
    for name in (name for name in (*_PCA_PARAMETERS, "rotate") if getattr(args, name) is not None):
        raise ValueError(f"{flag_of(name)} does not go with codes, which set their own. Omit it.")
    if args.cosine and args.metric not in (None, "cosine"):
        raise ValueError(f"--cosine contradicts --metric {args.metric}. Pass one of them.")
    if not isinstance(args.n_components, int | None):
        raise ValueError("Codes need a count as -k, or --recall or --max-bytes to choose it.")
    if args.dtype in ("float64", "bfloat16"):
        raise ValueError(f"Codes cannot be {args.dtype}. Pass another --dtype, such as int8.")
    given |= {"metric": "cosine"} if args.cosine else {}
    return given | ({"dtype": args.dtype} if args.dtype else {})
