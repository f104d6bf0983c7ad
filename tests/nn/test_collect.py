import copy
from collections import UserDict, namedtuple

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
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
        ("attention_mask", lambda batch: batch["attention_mask"] > 0),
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


def test_a_frozen_layer_that_two_blocks_share_stays_frozen():
    norm = nn.BatchNorm1d(3).double()
    model = nn.Sequential(nn.Sequential(norm), nn.Sequential(norm))
    norm.eval()
    collect(model, "1", [normal(5, 3)])
    assert [each.training for each in (model, *model, norm)] == [True, True, True, False]


def test_named_tuples_and_packed_sequences_move_to_the_models_device():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.layer = nn.Parameter(torch.empty(1, device="meta")), nn.Tanh()

        def forward(self, rows, packed):
            devices.extend(x.device.type for x in (rows, packed.data, packed.batch_sizes))
            return self.layer(normal(5, 3))

    devices, Pair = [], namedtuple("Pair", "rows packed")
    collect(Model(), "layer", [Pair(normal(5, 3), pack_sequence([normal(2, 3)]))])
    assert devices == ["meta", "meta", "cpu"]  # torch needs a sequence's sizes on the CPU.


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"layers": "recurent"}, ValueError, r"nearest names are \['recurrent'"),
        ({"layers": []}, ValueError, "empty"),
        ({"layers": [nn.Tanh()]}, TypeError, "names"),
        ({"layers": "unused"}, ValueError, r"\['unused'\] gave no rows in 2 batches"),
        ({"mask": lambda _: torch.ones(4, 6)}, ValueError, "'flat', batch 0: the mask has shape"),
        ({"layers": "*.x"}, ValueError, r"No layer of the model matches '\*\.x'"),
        ({"layers": "unus*"}, ValueError, r"\['unus\*'\] gave no rows"),
        ({"heads": 2}, ValueError, "5 features cannot be split into 2"),
        ({"heads": 0}, ValueError, "number of heads"),
        ({"heads": True}, TypeError, "integer"),
        ({"skip": -1}, ValueError, "number of tokens"),
        ({"skip": 7}, ValueError, "gave no rows"),
        ({"skip": 1, "mask": False}, ValueError, "need sequences"),
        ({"pool": "max"}, ValueError, "'last', 'mean'"),
        ({"max_bytes": "8GB"}, ValueError, "number of bytes"),
        ({"half_life": 9}, TypeError, "partial_fit"),
        ({"layers": nn.Conv1d}, ValueError, r"Its types are \['Encoder', 'GRU', 'Tanh'\]"),
        ({"mask": "keep"}, ValueError, "rows to keep or to leave out"),
        ({"inputs": "flat"}, TypeError, "True or False"),
        ({"batch_first": 1}, TypeError, "True or False"),
        ({"n_components": 6}, ValueError, "batch 0: n_components=6"),
        ({"batches": []}, ValueError, "in 0 batches"),
        ({"batches": BATCHES[0]}, TypeError, r"\[batch\]"),
        ({"mask": "absent"}, ValueError, "not a key"),
        ({"axis": 2}, ValueError, "no axis 2"),
        ({"axis": {"flt": 1}}, ValueError, "not among layers"),
        ({"axis": "channels"}, TypeError, "integer"),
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


@pytest.mark.parametrize(
    ("model", "key"),
    [(Keywords, "attention_mask"), (Keywords, "keep"), (WholeDict, "attention_mask")],
)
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


def channel_rows(output, axis=1):
    return output.movedim(axis, -1).flatten(0, -2)


@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [
        (nn.Conv2d(3, 32, 3, padding=1), (4, 3, 28, 28), 1),
        (nn.Conv2d(3, 5, 1), (3, 5, 5), 0),
        (nn.Conv1d(3, 5, 1), (4, 3, 5), 1),
        (nn.Conv1d(3, 5, 1), (3, 9), 0),
        (nn.Conv3d(3, 4, 1), (2, 3, 4, 4, 4), 1),
        (nn.ConvTranspose2d(3, 4, 2), (2, 3, 3, 3), 1),
        (nn.LazyConv1d(4, 2), (4, 3, 9), 1),
        (nn.BatchNorm1d(3), (4, 3, 9), 1),
        (nn.BatchNorm1d(3), (9, 3), 1),
        (nn.BatchNorm2d(3), (4, 3, 5, 5), 1),
        (nn.InstanceNorm1d(3), (4, 3, 9), 1),
        (nn.GroupNorm(1, 3), (4, 3, 9), 1),
        (nn.MaxPool1d(2), (4, 3, 8), 1),
        (nn.MaxPool1d(2), (9, 8), 1),
        (nn.AdaptiveAvgPool2d(1), (9, 3, 4, 4), 1),
    ],
)
def test_layers_with_channels_give_components_of_their_channels(layer, shape, axis):
    layer, x = layer.double().eval(), normal(*shape)
    fit = collect(layer, "", [x], n_components=2)[""]
    _, components, variances, _ = svd_pca(channel_rows(layer(x), axis), 2)
    assert_near(fit.components_, components, 1e-8)
    assert_near(fit.explained_variance_, variances, 1e-9)


class ChannelsLast(nn.Conv1d):
    def forward(self, x):
        return super().forward(x).mT


@pytest.mark.parametrize(
    ("layers", "shape", "axis"),
    [
        ([nn.Conv2d(3, 4, 1), nn.ReLU()], (4, 3, 5, 6), 1),
        ([nn.Conv2d(3, 4, 1), nn.Flatten(2)], (4, 3, 5, 6), 1),
        ([nn.Conv1d(3, 4, 1), nn.ReLU()], (4, 3, 9), 1),
        ([nn.Conv1d(3, 6, 1), nn.GLU(1)], (4, 3, 9), -2),
        ([nn.Conv1d(3, 4, 1), nn.Upsample(scale_factor=2)], (4, 3, 9), 1),
        ([nn.Sequential(nn.Conv1d(3, 4, 1), nn.Tanh())], (4, 3, 9), 1),
        ([ChannelsLast(3, 4, 1)], (4, 3, 9), -1),
        ([nn.Identity()], (4, 3, 5, 6), -1),
    ],
)
def test_an_output_that_may_be_channels_first_needs_axis(layers, shape, axis):
    model, x, last = nn.Sequential(*layers).double(), normal(*shape), str(len(layers) - 1)
    with pytest.raises(ValueError, match=f"Layer '{last}', batch 0: .*axis=1"):
        collect(model, last, [x])
    fit = collect(model, last, [x], axis=axis, n_components=2)[last]
    assert_fits(fit, channel_rows(model(x), axis))


class Tokens(nn.Module):
    def forward(self, x):
        return x.flatten(2).mT


def test_each_layer_has_its_own_axis_and_the_mask_follows_it():
    model = nn.Sequential(nn.Conv1d(3, 4, 1), nn.Tanh(), Tokens(), nn.Linear(4, 9)).double()
    # In the second batch there are as many tokens as channels.
    batches = [normal(5, 3, 9), normal(5, 3, 4)]
    fits = collect(model, list("0123"), batches, mask=lambda x: x[:, 0] > 0, axis={"1": 1})
    for depth, axis in enumerate([1, 1, 2, 2]):
        rows = torch.cat([model[: depth + 1](x).movedim(axis, -1)[x[:, 0] > 0] for x in batches])
        assert_near(fits[str(depth)].explained_variance_[:2], svd_pca(rows, 2)[2], 1e-9)


def test_a_layer_named_twice_counts_its_rows_once():
    model, x = nn.Sequential(nn.Sequential(nn.Identity())), normal(30, 3)
    fits = collect(model, ["0", "0", "0.0"], [x], n_components=2)
    assert [fit.n_samples_seen_ for fit in fits.values()] == [30, 30]
    assert_fits(fits["0"], x)


def test_a_layer_that_is_called_twice_is_mixed_only_on_request():
    shared, x = nn.Tanh(), normal(30, 3)
    model = nn.Sequential(shared, shared)
    with pytest.raises(ValueError, match=r"Layer '0', batch 0: .*more than once.*every_call"):
        collect(model, "0", [x])
    fit = collect(model, "0", [x], every_call=True, n_components=2)["0"]
    assert_fits(fit, torch.cat([x.tanh(), x.tanh().tanh()]))


def test_the_steps_of_a_loop_are_not_taken_for_pooled_rows():
    class Stepwise(nn.Sequential):
        def forward(self, inputs):
            return [self[0](step) for step in inputs.unbind(1)]

    batch = {key: BATCHES[0][key] for key in ("inputs", "attention_mask")}
    with pytest.raises(ValueError, match="the mask has shape"):
        collect(Stepwise(nn.Tanh()), "0", [batch], every_call=True)


INPUTS, MASK = BATCHES[0]["inputs"], BATCHES[0]["attention_mask"]


@pytest.mark.parametrize(
    "batch",
    [
        next(iter(DataLoader(TensorDataset(INPUTS, MASK, torch.arange(4)), batch_size=4))),
        (INPUTS, MASK.bool()),
        (INPUTS, MASK.log()),
        (torch.arange(28).view(4, 7), MASK),
        {"inputs": INPUTS, "padding_mask": MASK == 0},
        (INPUTS, torch.arange(28).view(4, 7)),
    ],
)
def test_what_may_be_a_mask_is_not_ignored(batch):
    with pytest.raises(ValueError, match=r"Batch 0: the item .* may be a mask"):
        collect(nn.Identity(), "", [batch])


class Masked(nn.Module):
    def forward(self, inputs, attention_mask):
        return inputs


@pytest.mark.parametrize(
    ("model", "second", "mask", "kept"),
    [
        (Masked(), MASK, None, MASK > 0),
        (nn.Identity(), {"attention_mask": MASK}, None, MASK > 0),
        (nn.Identity(), MASK, lambda batch: batch[1], MASK > 0),
        (nn.Identity(), MASK, False, MASK >= 0),
        (nn.Identity(), INPUTS, None, MASK >= 0),
        (nn.Identity(), torch.eye(4), None, MASK >= 0),
        (nn.Identity(), torch.tensor([0, 1, 1, 0]), None, MASK >= 0),
    ],
)
def test_a_tuple_may_hold_a_mask_or_labels(model, second, mask, kept):
    assert_fits(collect(model, "", [(INPUTS, second)], mask=mask, n_components=2)[""], INPUTS[kept])


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(3, 1, 8, batch_first=True, dtype=torch.float64)

    def forward(self, src, src_key_padding_mask=None):
        return self.layer(src, src_key_padding_mask=src_key_padding_mask)


@pytest.mark.parametrize(
    ("batch", "mask"),
    [
        ((INPUTS, MASK), lambda batch: batch[1]),
        ((INPUTS, {"attention_mask": MASK}), None),
        ({"src": INPUTS, "attention_mask": MASK}, None),
    ],
)
def test_a_model_that_could_take_the_mask_never_runs_without_it(batch, mask):
    with pytest.raises(ValueError, match=r"would run without the item .* as a dict"):
        collect(Attending(), "", [batch], mask=mask)


def test_a_mask_of_the_padding_is_refused_until_it_is_inverted():
    model, batch = Attending().eval(), {"src": INPUTS, "src_key_padding_mask": MASK == 0}
    for mask in (None, "src_key_padding_mask"):
        with pytest.raises(ValueError, match="src_key_padding_mask"):
            collect(model, "", [batch], mask=mask)
    fit = collect(model, "", [batch], mask=lambda b: b["src_key_padding_mask"] == 0, n_components=2)
    assert_fits(fit[""], model(**batch)[MASK > 0])


def test_a_decoder_is_not_given_the_encoders_mask():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 4, "d_kv": 2, "d_ff": 4, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=30, decoder_start_token_id=0, **sizes)
    model, ids = transformers.T5ForConditionalGeneration(config), torch.arange(28).view(4, 7)
    batch = {"input_ids": ids, "attention_mask": MASK, "labels": ids.masked_fill(ids % 7 > 1, -100)}
    with pytest.raises(ValueError, match="is the encoder's"):
        collect(model, "decoder.block.0", [batch])
    for layer, mask, rows in [
        ("decoder.block.0", lambda batch: batch["labels"] != -100, 8),
        ("encoder.block.0", "attention_mask", MASK.sum()),
    ]:
        assert collect(model, layer, [batch], mask=mask)[layer].n_samples_seen_ == rows
    batch = {"inputs": INPUTS, "attention_mask": MASK, "decoder_attention_mask": MASK.flip(0)}
    with pytest.raises(ValueError, match="is the encoder's"):
        collect(WholeDict(nn.Identity()), "", [batch])


def test_a_loader_of_lists_is_refused_until_collated():
    model, ids = nn.Embedding(30, 3).double(), torch.arange(30).view(6, 5)
    with pytest.raises(ValueError, match=r"collate_fn=torch\.tensor"):
        collect(model, "", DataLoader(ids.tolist(), batch_size=3))
    loader = DataLoader(ids.tolist(), batch_size=3, collate_fn=torch.tensor)
    assert_fits(collect(model, "", loader, n_components=2)[""], model.weight)
