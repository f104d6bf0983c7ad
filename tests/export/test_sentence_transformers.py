from collections import OrderedDict

import numpy as np
import pytest

from gpupca import PCA, export
from tests.export.models import (
    SIZE,
    WIDTH,
    assert_near,
    every_option,
    expected_scores,
    fitted,
    normalised,
    rows,
    unnormalised,
)

st = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
tokenizers = pytest.importorskip("tokenizers")
torch = pytest.importorskip("torch")

X = rows()
WORDS = [f"word{index}" for index in range(len(X))]


@pytest.fixture
def encoder():
    """Return a real encoder, which embeds the words as the rows of X."""
    vocabulary = tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, WORDS[0])
    embedding = modules.StaticEmbedding(tokenizers.Tokenizer(vocabulary), X.copy())
    return st.SentenceTransformer(modules=[embedding], device="cpu")


@unnormalised
def test_the_module_can_be_appended(options, encoder):
    dense = export.to_sentence_transformers(fitted(options, X))
    assert type(dense) is modules.Dense
    assert_near(encoder.append(dense).encode(WORDS), expected_scores(options, X))


@normalised
def test_a_lone_module_refuses_to_normalise(options):
    with pytest.raises(ValueError, match=r"normalize=True.*encoder"):
        export.to_sentence_transformers(fitted(options, X))


@every_option
def test_the_encoder_is_saved_with_the_model_in_it(options, encoder, tmp_path):
    assert export.to_sentence_transformers(fitted(options, X), encoder) is encoder
    assert_near(encoder.encode(WORDS), expected_scores(options, X))
    encoder.save(str(tmp_path), create_model_card=False)
    assert "gpupca" not in (tmp_path / "modules.json").read_text()
    loaded = st.SentenceTransformer(str(tmp_path), device="cpu")
    assert loaded.get_embedding_dimension() == SIZE
    assert_near(loaded.encode(WORDS), expected_scores(options, X))


@normalised
def test_no_module_is_replaced_whatever_its_name(options, encoder, tmp_path):
    named = OrderedDict({"1": encoder[0], "2": modules.Normalize()})
    encoder = st.SentenceTransformer(modules=named, device="cpu")
    unit = X / np.linalg.norm(X, axis=1, keepdims=True)
    export.to_sentence_transformers(fitted(options, unit), encoder)
    encoder.save(str(tmp_path), create_model_card=False)
    for each in encoder, st.SentenceTransformer(str(tmp_path), device="cpu"):
        assert len(each) == 4
        assert_near(each.encode(WORDS), expected_scores(options, unit), 1e-4)


def test_the_module_takes_the_dtype_of_the_encoder(encoder):
    options = {"whiten": False, "standardize": False, "normalize": True, "center": False}
    export.to_sentence_transformers(fitted(options, X.astype(np.float64)), encoder.half())
    assert_near(encoder.encode(WORDS), expected_scores(options, X), 10 * 2.0**-10)


def test_the_module_trains_and_draws_no_random_numbers():
    model, state = PCA(2).fit(X), torch.get_rng_state()
    dense = export.to_sentence_transformers(model)
    assert torch.equal(torch.get_rng_state(), state)
    dense({"sentence_embedding": torch.from_numpy(X)})["sentence_embedding"].sum().backward()
    assert_near(dense.linear.weight.grad, np.tile(X.sum(axis=0), (2, 1)))


def test_an_encoder_that_does_not_match_is_refused_and_unchanged(encoder):
    model = PCA(SIZE).fit(X)
    with encoder.truncate_embeddings(WIDTH), pytest.raises(ValueError, match="truncate_dim"):
        export.to_sentence_transformers(model, encoder)
    export.to_sentence_transformers(model, encoder)
    with pytest.raises(ValueError, match="only once"):
        export.to_sentence_transformers(model, encoder)
    assert len(encoder) == 2
