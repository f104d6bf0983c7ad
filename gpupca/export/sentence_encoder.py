"""Export to sentence-transformers."""

from typing import Any

from gpupca.export.affine import Exported, require


def to_sentence_transformers(model: Any, encoder: Any = None) -> Any:
    """Return a sentence-transformers `Dense` module that computes `model.transform`.

    Given a `SentenceTransformer`, it appends the module to that `encoder` and returns the encoder.
    Only that form can include `normalize=True`, as a `Normalize` module after it.
    """
    modules = require("sentence_transformers.sentence_transformer.modules", "sentence-transformers")
    import torch

    exported = Exported.of(model)
    with torch.inference_mode(False):
        matrix, bias = map(torch.from_numpy, exported.arrays("float32"))
        size, width = matrix.shape
        with torch.device("meta"):  # The meta device draws no random numbers.
            dense = modules.Dense(
                width, size, activation_function=None, init_weight=matrix, init_bias=bias
            )
        if encoder is None:
            remedy = "Pass the encoder too: to_sentence_transformers(model, encoder)."
            exported.refuse_normalising("one Dense module", remedy)
            return dense
        if encoder.truncate_dim is not None:
            raise ValueError(
                f"The encoder has truncate_dim={encoder.truncate_dim}, which would cut the model's "
                "output and not its input. Set it to None, and fit the model on whole embeddings."
            )
        if (given := encoder.get_embedding_dimension()) not in (None, width):
            raise ValueError(
                f"The encoder gives {given} dimensions, but the model takes {width}. Pass the "
                "encoder whose embeddings were fitted, and append the model only once."
            )
        encoder.append(dense.to(encoder.device, encoder.dtype))
    if exported.normalize:
        encoder.append(modules.Normalize())
    return encoder
