"""The batches of a fit, from files whose rows have weights."""

from collections.abc import Iterator
from typing import Any

from gpupca.data.batches import Batches
from gpupca.data.inputs import as_matrix
from gpupca.data.matrix import Matrix
from gpupca.data.schema import Schema


class WeightedBatches(Batches):
    """The matrices of a source such as a `Dataset`, whose `batches()` have `weights`."""

    def __iter__(self) -> Iterator[Matrix]:
        source: Any = self._batches
        for index, batch in enumerate(source.batches()):
            name = f"batch {index}"
            matrix = as_matrix(batch.values, batch.weights, device=self._device, name=name)
            self.schema = self.schema or Schema.of(source, matrix)
            yield matrix
