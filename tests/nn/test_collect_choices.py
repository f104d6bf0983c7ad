"""Which layers, features and tokens `collect` takes."""

import pytest
import torch
from torch import nn

from gpupca.nn import collect
from tests.nn.references import assert_near, normal, svd_pca


def assert_fits(fit, rows):
    rows = rows.flatten(0, -2)
    mean, components, variances, _ = svd_pca(rows, 2)
    assert fit.n_samples_seen_ == len(rows)
    assert_near(fit.mean_, mean, 1e-9)
    assert_near(fit.components_[:2], components, 1e-8)
    assert_near(fit.explained_variance_[:2], variances, 1e-9)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(11))
        self.head, self.unused = nn.Linear(4, 2), nn.Tanh()

    def forward(self, x):
        return self.head(nn.Sequential(*self.h)(x))


@pytest.mark.parametrize(
    ("layers", "names"),
    [
        ("h.*", [f"h.{index}" for index in range(11)]),
        ("h.[13].0", ["h.1.0", "h.3.0"]),
        ("h.1?.**", ["h.10.0", "h.10.1"]),
        ("**.10", ["h.10"]),
        ("**.head", ["head"]),
        ("*", ["head"]),  # The others never run.
        (nn.Linear, [*(f"h.{index}.0" for index in range(11)), "head"]),
        (["head", Blocks], ["head", ""]),
        (["head", "h.2.*", "h.2.0"], ["head", "h.2.0", "h.2.1"]),
    ],
)
def test_patterns(layers, names):
    assert list(collect(Blocks(), layers, [normal(9, 4).float()])) == names


def test_a_pattern_without_its_prefix_is_told_the_prefix():
    with pytest.raises(ValueError, match=r"nearest names are \['body\.h\.\*'\]"):
        collect(nn.ModuleDict({"body": Blocks()}), "h.*", [])


def test_heads_by_pattern_and_by_name():
    model, x = Blocks().double(), normal(3, 9, 4)
    fits = collect(model, ["h.[01]", "head"], [x], heads={"h.1": 1, "h.1*": 4, nn.Sequential: 2})
    for fit, rows in zip(fits["h.0"], model.h[0](x).chunk(2, -1), strict=True):
        assert_fits(fit, rows)
    assert [fit.n_features_in_ for fit in fits["h.1"]] == [4]
    assert fits["head"].n_features_in_ == 2


def test_heads_on_an_axis_of_their_own_are_not_split_again():
    with pytest.raises(ValueError, match="axis of their own"):
        collect(nn.Identity(), "", [normal(3, 2, 9, 4)], axis=-1, heads=2)


def test_inputs_are_taken_before_the_layer_overwrites_them():
    x = normal(30, 3)
    assert_fits(collect(nn.ReLU(inplace=True), "", [x.clone()], inputs=True)[""], x)


def test_an_input_by_keyword_is_the_first_parameter():
    batch = {"input2": normal(30, 3), "input1": normal(30, 4, seed=1)}
    fit = collect(nn.Bilinear(4, 3, 2).double(), "", [batch], inputs=True)[""]
    assert_fits(fit, batch["input1"])


def test_inputs_with_channels_or_ids():
    model, x = nn.Sequential(nn.Conv1d(3, 4, 1)).double(), normal(5, 3, 9)
    assert_fits(collect(model, "0", [x], inputs=True)["0"], x.mT)
    with pytest.raises(ValueError, match="axis=1"):
        collect(model, "", [x], inputs=True)
    with pytest.raises(ValueError, match=r"its input is torch\.int64"):
        collect(nn.Embedding(9, 3), "", [torch.arange(9).view(3, 3)], inputs=True)


class Layouts(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.flat, self.pooled, self.turned = (nn.Identity() for _ in range(4))
        self.calls = 0

    def forward(self, x, attention_mask=None):
        self.calls += 1
        self.plain(x), self.flat(x.flatten(0, 1)), self.pooled(x[:, -1])
        return self.turned(x.transpose(0, 1).contiguous())


def padded(size, length, left=False):
    mask = torch.arange(length) < 1 + torch.arange(size)[:, None] * 3 % length
    return {
        "x": normal(size, length, 3, seed=size),
        "attention_mask": mask.flip(1) if left else mask,
    }


def kept(batches, skip=0):
    pairs = (pair for batch in batches for pair in zip(*batch.values(), strict=True))
    return torch.cat([x[mask][skip:] for x, mask in pairs])


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("skip", [0, 2])
def test_the_mask_and_skip_follow_each_layers_order(skip, left):
    model, batches = Layouts(), [padded(4, 7, left), padded(5, 5, left)]
    fits = collect(model, ["plain", "turned", "pooled"], batches, skip=skip)
    assert model.calls == len(batches)
    assert_fits(fits["plain"], kept(batches, skip))
    assert_fits(fits["turned"], kept(batches, skip))
    assert_fits(fits["pooled"], torch.cat([batch["x"][:, -1] for batch in batches]))
    assert_fits(collect(model, "flat", batches, skip=skip)["flat"], kept(batches, skip))


@pytest.mark.parametrize("size", [1, 4])
def test_skip_without_a_mask(size):
    x = normal(size, 7, 3)
    for fit in collect(Layouts(), ["plain", "turned"], [x], skip=1).values():
        assert_fits(fit, x[:, 1:])


def test_flattened_tokens_beside_a_length_first_layer_need_their_order():
    with pytest.raises(ValueError, match=r"'flat'.*batch_first"):
        collect(Layouts(), ["turned", "flat"], [padded(4, 7)] * 2)


@pytest.mark.parametrize(("layer", "batch_first"), [("plain", True), ("turned", False)])
def test_a_square_first_batch_needs_the_order(layer, batch_first):
    batches = [padded(7, 7)]
    with pytest.raises(ValueError, match="batch_first"):
        collect(Layouts(), layer, batches)
    assert_fits(collect(Layouts(), layer, batches, batch_first=batch_first)[layer], kept(batches))


@pytest.mark.parametrize(("size", "skip"), [(7, 0), (7, 1), (4, 1)])
def test_torchs_length_first_layers_need_the_order_where_it_matters(size, skip):
    class Recurrent(nn.GRU):
        def forward(self, x, attention_mask=None):
            return super().forward(x)

    model, batch = Recurrent(3, 4).double(), padded(size, 7)
    given = batch | {"x": batch["x"].transpose(0, 1)}
    with pytest.raises(ValueError, match="batch_first"):
        collect(model, "", [given], skip=skip)
    fit = collect(model, "", [given], skip=skip, batch_first=False)[""]
    assert_fits(fit, kept([batch | {"x": model(**given)[0].transpose(0, 1)}], skip))


def transposed_mask(batch):
    return batch["attention_mask"].T


@pytest.mark.parametrize("layer", ["plain", "turned", "flat", "pooled"])
@pytest.mark.parametrize("options", [{}, {"skip": 1}, {"pool": "mean"}])
def test_a_transposed_mask_is_refused_unless_the_shapes_place_it(layer, options):
    batches = [padded(4, 7), padded(5, 5)]
    if layer in ("plain", "turned") and not options:
        assert_fits(collect(Layouts(), layer, batches, mask=transposed_mask)[layer], kept(batches))
    else:
        with pytest.raises(ValueError, match=r"must then be \(batch, length\)|the mask has shape"):
            collect(Layouts(), layer, batches, mask=transposed_mask, **options)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("skip", [0, 2])
@pytest.mark.parametrize("layer", ["plain", "turned", "flat"])
@pytest.mark.parametrize(
    ("pool", "reduce"), [("last", lambda x: x[-1]), ("mean", lambda x: x.mean(0))]
)
def test_pool_gives_a_row_for_each_sequence_that_keeps_a_token(pool, reduce, layer, skip, left):
    batches = [padded(4, 7, left), padded(6, 5, left)]
    pairs = [pair for batch in batches for pair in zip(*batch.values(), strict=True)]
    rows = torch.stack([reduce(x[mask][skip:]) for x, mask in pairs if mask.sum() > skip])
    for batch in batches:
        batch["x"][~batch["attention_mask"]] = torch.nan
    assert_fits(collect(Layouts(), layer, batches, pool=pool, skip=skip)[layer], rows)


def test_pool_without_a_mask_and_with_weights():
    x, weights = normal(9, 4, 3).bfloat16(), torch.tensor([1, 0, 3, 4]).expand(9, 4)
    last = collect(nn.Identity(), "", [x.double()], pool="last")[""]
    assert_fits(last, x[:, -1])
    mean = collect(nn.Identity(), "", [x], pool="mean", mask=lambda _: weights)[""]
    rows = (x.double() * weights[..., None]).sum(1) / 8
    assert_near(mean.explained_variance_, svd_pca(rows, 3)[2], 1e-6)
    with pytest.raises(ValueError, match="at least 0"):
        collect(nn.Identity(), "", [x], pool="mean", mask=lambda _: -weights)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("inputs", [False, True])
def test_sparse_values_give_the_fit_of_dense_ones(layout, inputs):
    x, model = normal(30, 6).relu(), nn.Sequential(nn.Identity())
    fits = collect(model, "0", [x.to_sparse(layout=layout)], inputs=inputs, heads=2)["0"]
    for fit, rows in zip(fits, x.chunk(2, -1), strict=True):
        assert_fits(fit, rows)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_values_are_refused_with_a_remedy(layout):
    batch = torch.nested.nested_tensor([normal(3, 4), normal(5, 4)], layout=layout)
    with pytest.raises(ValueError, match=r"Layer '0', batch 0: .* nested tensor\. Pad"):
        collect(nn.Sequential(nn.Identity()), "0", [batch])


def test_a_named_mask_is_not_withheld_from_a_model_that_takes_one():
    class Model(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x)

    keep = torch.arange(5).expand(4, 5) < 3
    model, batch = Model(3, 3), {"x": torch.randn(4, 5, 3), "pad_mask": keep}
    with pytest.raises(ValueError, match="would run without the item 'pad_mask'"):
        collect(model, "", [batch], mask="pad_mask")
    assert collect(model, "", [batch | {"mask": keep}], mask="pad_mask")[""].n_samples_ == 12
