"""A trained autoencoder, which is immutable and held on the host in float64."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpupca.autoencoder.gradient import RESOLUTION, Rule
from gpupca.backends import HOST, HostArray
from gpupca.backends.norms import norm
from gpupca.model.affine import Affine
from gpupca.model.fitted import Model
from gpupca.model.signs import sign_flips
from gpupca.moments.columns import Columns
from gpupca.solvers.eigen.orthonormal import orthonormalise

# A running covariance keeps the rounding of its first step, which was taken in random axes. This
# coarser share of the total deviation was chosen so that the rounding does not count as rank.
RUNNING_RESOLUTION = 1e-9


@dataclass(frozen=True)
class Network:
    columns: Columns
    encoder: HostArray  # (k, p)
    decoder: HostArray  # (p, k)
    spread: HostArray  # (p, k or more). Its outer product is the covariance's leading part.

    @classmethod
    def of(cls, columns: Columns, decoder: HostArray, spread: HostArray, rule: Rule) -> "Network":
        if rule.ordered:
            decoder = decoder * sign_flips(np, decoder.T).T
        encoder = decoder.T
        if not rule.is_orthonormal:
            basis, mixing = np.linalg.qr(decoder)
            encoder = np.linalg.solve(mixing, basis.T)
        return cls(columns, *map(np.ascontiguousarray, (encoder, decoder, spread)))

    @cached_property
    def encoding(self) -> Affine:
        return Affine.about(self.columns, self.encoder)

    @cached_property
    def decoding(self) -> Affine:
        return Affine.to_rows(self.decoder, self.columns.mean)

    def to_model(self, ddof: float, loss: float | None) -> Model:
        """Return a PCA model, by orthogonalising the decoder and decorrelating the codes.

        `loss` is the loss of these weights on all the rows, or None if that is not known.
        """
        columns, root_weight = replace(self.columns, ddof=ddof), np.sqrt(self.columns.weight)
        basis, total = orthonormalise(HOST, self.decoder), columns.total_norm
        values, rotation = HOST.svd(self.spread.T @ basis * root_weight)
        left = total * np.sqrt(max(1 - (norm(values) / (total or 1.0)) ** 2, 0))
        dropped = np.sqrt(loss) * root_weight if loss else left  # A tiny loss underflows to 0.
        resolution = np.asarray(total * (RUNNING_RESOLUTION if loss is None else RESOLUTION))
        components = (basis @ rotation).T
        model = Model.of(columns, components, values, resolution, float(dropped), "autoencoder")
        model.refuse_overflow()
        return model
