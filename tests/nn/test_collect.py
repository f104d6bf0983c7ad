import copy
from collections import UserDict

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gpupca.nn import collect
from tests.nn.references import assert_near, normal, svd_pca


class Encoder(nn.Module):
    """Token outputs in a tuple, flattened, pooled and transposed, and a layer that never runs."""

    def __init__(self):
        super().__init__()
        self.recurrent = nn.GRU(3, 5, batch_first=True, dtype=torch.float64)
        self.flat, self.pooled, self.transposed, self.unused = (nn.Tanh() for _ in range(4))
        for seed, parameter in enumerate(self.parameters()):
            parameter.data = normal(*parameter.shape, seed=seed)

    def forward(self, inputs, attention_mask=None, keep=None):
        states, _ = self.recurrent(inputs)
        self.flat(states.flatten(0, 1))
        self.pooled(states[:, 0])
        self.transposed(states.transpose(0, 1))
        return {"states": states}


def padded(n, length):
    mask = (torch.arange(length) <= torch.arange(n)[:, None] + 1).long()
    inputs = normal(n, length, 3, seed=n).masked_fill(mask[..., None] == 0, 1e3)
    return {"inputs": inputs, "attention_mask": mask, "keep": inputs[..., 0] < 0}


BATCHES = [padded(4, 7), UserDict(padded(6, 5))]


def assert_fits(fit, rows):
    mean, components, variances, _ = svd_pca(rows, 2)
    assert_near(fit.mean_, mean, 1e-9)
    assert_near(fit.components_, components, 1e-8)
    assert_near(fit.explained_variance_, variances, 1e-9)


def states_where(model, select):
    return torch.cat([model(**batch)["states"][select(batch)] for batch in BATCHES])


def test_one_pass_fits_every_layer_without_its_padding():
    model = Encoder()
    fits = collect(model, ["recurrent", "flat", "pooled", ""], iter(BATCHES), n_components=2)
    tokens = states_where(model, lambda batch: batch["attention_mask"] == 1)
    assert_fits(fits["recurrent"], tokens)
    assert_fits(fits[""], tokens)
    assert_fits(fits["flat"], tokens.tanh())
    assert_fits(fits["pooled"], states_where(model, lambda _: (slice(None), 0)).tanh())


@pytest.mark.parametrize(
    ("mask", "select"),
    [
        ("keep", lambda batch: batch["keep"]),
        (lambda batch: ~batch["keep"], lambda batch: ~batch["keep"]),
        (False, lambda batch: batch["attention_mask"] >= 0),
    ],
)
def test_mask_overrides_the_attention_mask(mask, select):
    model = Encoder()
    fits = collect(model, "recurrent", BATCHES, mask=mask, n_components=2)
    assert_fits(fits["recurrent"], states_where(model, select))


def test_a_loader_with_labels_and_an_output_that_is_overwritten():
    model = nn.Sequential(nn.Dropout(), nn.Linear(3, 4), nn.ReLU(inplace=True)).double()
    x = normal(30, 3)
    loader = DataLoader(TensorDataset(x, torch.arange(30)), batch_size=7)
    assert_fits(collect(model, ["1"], loader, n_components=2)["1"], model[1](x))


def test_a_tuple_fills_the_required_arguments():
    model, x, y = nn.Bilinear(3, 3, 4).double(), normal(30, 3), normal(30, 3, seed=1)
    assert_fits(collect(model, "", [(x, y, "label")], n_components=2)[""], model(x, y))


def test_autocast_gives_the_exact_fit_of_the_narrow_activations():
    model, x = nn.Linear(3, 4), normal(50, 3).float()
    with torch.autocast("cpu"):
        fit, output = collect(model, "", [x], n_components=2)[""], model(x)
    assert_near(fit.explained_variance_, svd_pca(output, 2)[2], 1e-5)


def test_the_model_is_left_as_it_was_even_by_a_failure():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout().eval()).double()
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"Layer '0', batch 1: .*NaN"):
        collect(model, "0", [normal(5, 3), normal(5, 3) * torch.nan])
    assert [module.training for module in model.modules()] == [True, True, False]
    torch.testing.assert_close(model.state_dict(), state)
    assert model(normal(5, 3) * torch.nan).isnan().all()  # A hook left behind would raise.


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"layers": "recurent"}, ValueError, r"nearest names are \['recurrent'"),
        ({"layers": []}, ValueError, "empty"),
        ({"layers": [nn.Tanh()]}, TypeError, "names"),
        ({"layers": "unused"}, ValueError, r"\['unused'\] gave no rows in 2 batches"),
        ({"layers": "transposed"}, ValueError, "Layer 'transposed', batch 0: the mask has shape"),
        ({"batches": []}, ValueError, "in 0 batches"),
        ({"batches": BATCHES[0]}, TypeError, r"\[batch\]"),
        ({"mask": "absent"}, ValueError, "not a key"),
        ({"mask": torch.ones(4, 7)}, TypeError, "function of the batch"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        collect(Encoder(), **{"layers": "flat", "batches": BATCHES} | arguments)


class Keywords(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs)


class WholeDict(nn.Sequential):
    def forward(self, features):
        return super().forward(features["inputs"])


@pytest.mark.parametrize("model", [Keywords, WholeDict])
@pytest.mark.parametrize("key", ["attention_mask", "keep"])
@pytest.mark.parametrize("paired", [False, True])
def test_labels_and_the_mask_need_not_be_arguments(model, key, paired):
    inputs, mask = BATCHES[0]["inputs"], BATCHES[0]["attention_mask"]
    batch = {"inputs": inputs, key: mask, "labels": torch.zeros(4)}
    batches = [(batch, torch.zeros(4)) if paired else batch]
    fits = collect(model(nn.Identity()), "0", batches, mask=key if key == "keep" else None)
    assert_near(fits["0"].explained_variance_, svd_pca(inputs[mask > 0], 3)[2], 1e-9)


def test_a_misspelt_key_is_not_dropped():
    with pytest.raises(TypeError, match="atention_mask"):
        collect(Keywords(nn.Identity()), "0", [{"inputs": normal(4, 3), "atention_mask": None}])


def test_layers_of_a_transformer_encoder_with_padding():
    class Padded(nn.TransformerEncoder):
        def forward(self, inputs, attention_mask):
            return super().forward(inputs, src_key_padding_mask=attention_mask == 0)

    torch.manual_seed(0)
    model = Padded(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 2).double()
    batch = {"inputs": normal(4, 7, 4), "attention_mask": BATCHES[0]["attention_mask"]}
    rows = model(**batch)[batch["attention_mask"] > 0]
    fit = collect(model, "layers.1", [batch], n_components=2)["layers.1"]
    assert_near(fit.explained_variance_, svd_pca(rows, 2)[2], 1e-9)
    assert torch.backends.mha.get_fastpath_enabled()
