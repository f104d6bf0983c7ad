"""Turn a command's options into the estimator that it is to fit."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from gpupca.cli.scoring import fingerprint
from gpupca.compress.compressor import Compressor
from gpupca.estimators.incremental import IncrementalPCA
from gpupca.estimators.pca import PCA
from gpupca.estimators.storage import load
from gpupca.io.dataset import Dataset

Fittable: TypeAlias = PCA | IncrementalPCA | Compressor
_CODE_OPTIONS = "--dtype int8, --dtype binary, --recall, --max-bytes or --metric"


def load_for(path: Path, device: str | None) -> Any:
    """Load a model, to run on that device and give arrays."""
    return load(path).set_params(device=device).set_output(transform="default")


def matching(dataset: Dataset, model: Any, path: Path) -> Dataset:
    """Return the rows with the columns of the model that was loaded from `path`."""
    fitted = model.schema_
    # A DataFrame's labels 0, 1, 2 are not feature names, but a file has them as text.
    has_labels = sorted(fitted.labels or ()) == sorted(dataset.feature_names or ())
    names = fitted.names or (fitted.labels if has_labels else None)
    return dataset.matching(fitted.width, names, f"the model {path}")


@dataclass(frozen=True)
class Blueprint:
    """An estimator that is not fitted yet, and how its scores are then to be rotated."""

    estimator: PCA | Compressor
    rotation: str | None
    reference: Fittable | None

    @classmethod
    def of(cls, args: Namespace, updated: Fittable | None = None) -> "Blueprint":
        """Read the options. A model to update, or else to align with, gives those left out."""
        reference = args.align and as_fittable(load_for(args.align, args.device), args.align)
        if args.rotate and reference:
            raise ValueError("--rotate and --align each set the rotation. Pass one of them.")
        if updated and not (args.rotate or reference) and _is_rotated(updated):
            reference = updated
        template = updated or reference
        if isinstance(template, Compressor) or _asks_for_codes(args):
            if template and not isinstance(template, Compressor):
                raise ValueError(f"The earlier model gives no codes. Leave out {_CODE_OPTIONS}.")
            if reference and not isinstance(reference, Compressor):
                raise ValueError(f"{args.align} gives no codes to align with. Leave out --align.")
            for name in ("recall", "max_bytes") if updated else ():
                if getattr(args, name) not in (None, getattr(updated, name)):
                    raise ValueError(
                        "An update keeps the model's kind of codes, so it cannot meet another "
                        f"--{name.replace('_', '-')}. Leave that out, or fit anew."
                    )
            return cls(_compressor(args, template), None, reference)
        parameters = {} if template is None else template.get_params()
        parameters.pop("batch_size", None)
        parameters |= _pca_parameters(args)
        if reference:
            parameters["n_components"] = size = reference.n_components_
            if args.n_components not in (None, size):
                raise ValueError(
                    f"The scores are to be aligned with the earlier model's {size}, which "
                    f"-k {args.n_components} would prevent. Leave out -k, or pass --rotate and "
                    "no --align."
                )
        return cls(PCA(**parameters | {"device": args.device}), args.rotate, reference)

    def describes(self, model: Fittable) -> bool:
        """Tell whether the options ask for nothing that this model does not have already."""
        if self.rotation or (self.reference and fingerprint(self.reference) != fingerprint(model)):
            return False
        asked, own = self.estimator.get_params(), model.get_params()
        if self.reference:
            del own["n_components"]  # An alignment asks for the count that a share came to.
        return self.gives_codes or all(asked.get(name, own[name]) == own[name] for name in own)

    @property
    def gives_codes(self) -> bool:
        return isinstance(self.estimator, Compressor)

    def matching(self, dataset: Dataset, args: Namespace) -> Dataset:
        """Return the rows with the columns of any model that they are to be aligned with."""
        return matching(dataset, self.reference, args.align) if args.align else dataset

    def finished(self, model: Any, rows: Any) -> Any:
        """Return the fitted model with its rotation. Only ITQ reads the rows."""
        if self.reference is not None:
            return model.align(self.reference)
        return model if self.rotation is None else model.rotate(self.rotation, rows)


def as_fittable(model: Any, path: Path) -> Fittable:
    if not isinstance(model, Fittable):
        raise ValueError(f"{path} holds a {type(model).__name__}. Pass a model that `fit` saved.")
    return model


def _is_rotated(model: Fittable) -> bool:
    return isinstance(model, Compressor) or model.model_.rotation is not None


def _asks_for_codes(args: Namespace) -> bool:
    return args.dtype in ("int8", "binary") or bool(args.recall or args.max_bytes or args.metric)


def _pca_parameters(args: Namespace) -> dict[str, Any]:
    """Return the arguments of `PCA` that the options give, and none that they leave out."""
    flags = {"normalize": args.normalize or args.cosine, "standardize": args.standardize}
    given = {name: True for name, is_set in {**flags, "whiten": args.whiten}.items() if is_set}
    names = "n_components", "ddof", "svd_solver", "tol", "iterated_power"
    values = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    return given | values | ({"center": False} if args.no_center or args.cosine else {})


def _compressor(args: Namespace, template: Compressor | None) -> Compressor:
    names = "no_center", "normalize", "standardize", "whiten", "rotate", "svd_solver"
    unsuited = [name for name in names if getattr(args, name)]
    unsuited += [n for n in ("ddof", "tol", "iterated_power") if getattr(args, n) is not None]
    if unsuited:
        raise ValueError(
            f"--{unsuited[0].replace('_', '-')} does not go with codes, whose PCA and rotation "
            "follow from --metric and --dtype. Leave it out."
        )
    if args.cosine and args.metric not in (None, "cosine"):
        raise ValueError(f"--cosine contradicts --metric {args.metric}. Pass one of them.")
    if not isinstance(args.n_components, int | None):
        raise ValueError(
            "Codes need a count as -k. To have it chosen, pass --recall or --max-bytes."
        )
    if args.dtype in ("float64", "bfloat16"):
        raise ValueError(f"Codes cannot be {args.dtype}. Pass float32, float16, int8 or binary.")
    metric = "cosine" if args.cosine else args.metric
    asked = {"n_components": args.n_components, "dtype": args.dtype, "metric": metric}
    if template is not None:
        fixed = template.n_components_, template.dtype_, template.metric
        for (name, value), earlier in zip(asked.items(), fixed, strict=True):
            if value not in (None, earlier):
                raise ValueError(
                    f"The earlier model has {name} {earlier}, and its codes would not match those "
                    f"of {value}. Leave that option out, or fit anew."
                )
            asked[name] = earlier
    asked["metric"] = asked["metric"] or "cosine"
    return Compressor(**asked, recall=args.recall, max_bytes=args.max_bytes, device=args.device)
