"""`fit --update`: the state that `fit` stores beside a model, and the adding of files to it."""

import hashlib
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.backends import HOST, HostArray
from gpupca.backends.base import unit_vectors
from gpupca.cli.estimator import FitSpec, Fittable, flag_of, rows_to_fit
from gpupca.compress.compressor import Compressor
from gpupca.estimators import storage
from gpupca.estimators.incremental import IncrementalPCA
from gpupca.estimators.pca import PCA
from gpupca.io import model_file
from gpupca.io.dataset import Dataset
from gpupca.io.shard import Shard, is_low_precision, listing

_PREFIX = "update."
_BLOCK = 2**22  # bytes
_HEAD_ROWS = 256  # Files of different rows do not share so many by chance.
_READ_OPTIONS = ("column", "mask", "input_dtype")  # They decide which values are fitted.


@dataclass
class UpdateState:
    """The fields are stored as in docs/file-format.md. Digests stand in for the files' names."""

    stream: IncrementalPCA = field(default_factory=IncrementalPCA)  # of all the rows so far
    files: list[list[Any]] = field(default_factory=list)  # [checksum, head rows, head digest]
    paths: list[str] = field(default_factory=list)
    reading: dict[str, Any] = field(default_factory=dict)
    n_rows: int = 0

    @classmethod
    def load(cls, path: Path, model: Fittable) -> "UpdateState":
        description, arrays = model_file.read(path)
        stored = description["values"] | arrays
        own = {name.removeprefix(_PREFIX): stored[name] for name in stored if _PREFIX in name}
        if not isinstance(model, IncrementalPCA) and "shift" not in own:
            raise ValueError(
                f"{path} keeps no summary of its rows, so none can be added exactly. Fit all the "
                "files once more, with `gpupca fit --updatable`."
            )
        stream = model if isinstance(model, IncrementalPCA) else _stream_from(own, model)
        lists = own.get("files", []), own.get("paths", [])
        return cls(stream, *lists, own.get("reading", {}), own.get("count") or stored["count"])

    def save(self, model: Any, path: Path) -> None:
        own = {} if model is self.stream else self.stream._stored()
        own.pop("includes", None)  # The files are what identifies these rows.
        own |= {"files": self.files, "paths": self.paths, "reading": self.reading}
        storage.save(model, path, {_PREFIX + name: value for name, value in own.items()})

    def apply_read_options(self, args: Namespace) -> list[str]:
        """Have new files read as the fitted ones were. Return notes on that, for the summary."""
        if not (stored := self.reading):
            doubt = "how its files were read" if self.files else "files, so repeats count twice"
            return [f"{args.update} does not record {doubt}"] if args.update else []
        notes = []
        for name in _READ_OPTIONS:
            flag, given = flag_of(name), getattr(args, name)
            fitted = stored["data" if name == "column" else name]
            if given and fitted and sorted(np.ravel(given)) != sorted(np.ravel(fitted)):
                raise ValueError(f"{args.update} was fitted with {flag} {fitted}. Leave it out.")
            if stored[name] and not given:
                setattr(args, name, stored[name])
                notes.append(f"read with the model's own {flag}: {stored[name]}")
        return notes

    def add_files(self, dataset: Dataset) -> Dataset:
        """Record the files that have not been fitted, and return them."""
        checksums, paths, shards = {entry[0] for entry in self.files}, set(self.paths), []
        heads = {(rows, digest) for _, rows, digest in self.files}
        lengths = {rows for rows, _ in heads}
        if self.files and not self.reading:
            _check_no_unnamed_numbers(dataset)
        for shard in dataset.shards:
            checksum, path = _digests(shard)
            if checksum in checksums or not len(head := _head(dataset, shard)):
                continue
            if path in paths or any((n, _digest_rows(head[:n])) in heads for n in lengths):
                raise ValueError(
                    f"{shard.path} has the path or the first rows of a fitted file, and may have "
                    "changed, so rows could count twice. Pass only files of new rows under new "
                    "names, or fit all the files without --update."
                )
            shards.append(shard)
            self.files.append([checksum, len(head), _digest_rows(head)])
            self.paths.append(path)
        if shards:
            given = {name: getattr(dataset.options, name) for name in _READ_OPTIONS}
            self.reading = given | {"data": self.reading.get("data") or shards[0].columns}
        return replace(dataset, shards=shards)

    def fit(self, dataset: Dataset, spec: FitSpec) -> Any:
        """Fit a new model, and keep the summary of its rows."""
        model, (rows, weights) = spec.estimator, rows_to_fit(dataset)
        if isinstance(model, Compressor):
            self._add_rows(dataset, model.fit(rows, sample_weight=weights), model.device)
        elif isinstance(rows, Dataset):
            model = _as_pca(self._stream_like(model).fit(rows), model)
        else:  # Rows in memory can take any solver, as they do in `reduce`.
            model.fit(rows, sample_weight=weights)
            self._stream_like(model).partial_fit(rows, sample_weight=weights)
        return spec.rotated(model, rows, dataset)

    def update(self, old: Fittable, new: Dataset, given: Dataset, spec: FitSpec) -> Any:
        """Return the model of the old rows and the `new` ones. ITQ reads the `given` files."""
        if not new.shards and spec.is_met_by(old):
            return old
        like = old if isinstance(old, Compressor) else spec.estimator
        pca = self._add_rows(new, like, spec.estimator.device)
        model = old if old is self.stream else _as_pca(self.stream, pca)
        if isinstance(old, Compressor):
            model = old._with_model(model.model_, old._quantizer)
        return spec.rotated(model, given, new)

    def _add_rows(self, dataset: Dataset, like: PCA | Compressor, device: Any) -> PCA:
        """Add the rows to the stream as `like` fits them, and return its PCA."""
        pca = like.pca_ if isinstance(like, Compressor) else like
        stream = self._stream_like(pca).set_params(device=device)
        for batch in replace(dataset, task="fitting").batches():
            values = batch.values
            if isinstance(like, Compressor) and like.metric == "cosine":
                dtype = np.float32 if is_low_precision(values.dtype) else np.float64
                values = unit_vectors(HOST.xp, values.astype(np.float64), 1)[0].astype(dtype)
            stream.partial_fit(values, sample_weight=batch.weights)
        return pca

    def _stream_like(self, pca: PCA) -> IncrementalPCA:
        shared = self.stream.get_params().keys() & pca.get_params().keys()
        self.stream.set_params(**{name: getattr(pca, name) for name in shared})
        return self.stream


def _stream_from(summary: dict[str, Any], model: Fittable) -> IncrementalPCA:
    stream = IncrementalPCA()
    stream._restore(summary)
    stream._record(model.schema_, HOST)
    return stream


def _as_pca(stream: IncrementalPCA, like: PCA) -> Any:
    pca = stream.to_pca().set_params(**like.get_params())
    if pca.whiten:
        pca.model_.check_no_hidden_column()
    return pca


def _check_no_unnamed_numbers(dataset: Dataset) -> None:
    """Refuse numbers that the first fit of an older model may have taken as its data or mask."""
    for shard in dataset.shards:
        named = {*shard.columns, *shard.keep, *dataset.options.not_data}
        named |= {name.split(".")[0] for name in named}
        if unnamed := [name for name in shard.numeric_fields() if name not in named]:
            raise ValueError(
                f"The model does not record how its files were read, and {shard.path} also has "
                f"{listing(unnamed)}. Pass the first fit's --column and --mask, and --drop others."
            )


def _digests(shard: Shard) -> list[str]:
    """Digest a file's bytes, by blocks so that every core takes part, and its path."""

    def of_block(start: int) -> bytes:
        return hashlib.sha256(np.fromfile(shard.path, np.uint8, _BLOCK, offset=start).data).digest()

    with ThreadPoolExecutor() as pool:
        blocks = b"".join(pool.map(of_block, range(0, shard.stamp[0], _BLOCK)))
    return [hashlib.sha256(each).hexdigest()[:32] for each in (blocks, bytes(shard.path.resolve()))]


def _head(dataset: Dataset, shard: Shard) -> HostArray:
    parts, count = [np.empty((0, dataset.width))], 0
    for values in replace(dataset, shards=[shard], progress=False):
        parts.append(values[: _HEAD_ROWS - count])
        if (count := count + len(parts[-1])) == _HEAD_ROWS:
            break
    return np.concatenate(parts, dtype=np.float64, casting="unsafe")


def _digest_rows(values: HostArray) -> str:
    """Digest values as float32, in which text that was written from them reads back the same."""
    with np.errstate(over="ignore"):
        return hashlib.sha256(values.astype("<f4").tobytes()).hexdigest()[:32]
