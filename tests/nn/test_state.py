"""Statistics that something else writes or casts: weight averages, FSDP and checkpoints."""

import copy
import pickle
import pickletools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

from gpupca.nn import PCA, Whitening
from tests.nn.references import assert_near, normal, svd_pca, with_spreads, zca

X = with_spreads(40, [5, 3, 2, 1]) + 1000.3
# The mean and the variances of X, with other correlations.
OTHER = (X - X.mean(0)) * torch.tensor([1, -1, 1, 1]) + X.mean(0)


@pytest.fixture(params=["pca", "zca"])
def make(request):
    if request.param == "pca":
        return lambda: PCA(4, 2, momentum=None)
    return lambda: Whitening(4, momentum=None)


def trained(layer, rows=X):
    layer(rows)
    return layer


def assert_maps_as_fitted(layer, rows, run=None):
    output = layer(rows) if run is None else run(rows)
    if isinstance(layer, PCA):
        assert_near(output.abs(), svd_pca(rows, 2)[3].abs(), 1e-9)
    else:
        assert_near(output, zca(rows), 1e-9)


def cast_as_fsdp_does(layer, dtype):
    for buffer in layer.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.to(dtype)


@pytest.mark.parametrize("compiled", [False, True])
def test_eval_follows_an_uncounted_write_and_solves_once(make, compiled):
    torch.compiler.reset()
    layer = trained(make()).eval()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    assert_maps_as_fitted(layer, X, run)
    for write, rows in [
        (lambda buffer, new: buffer.data.copy_(new), OTHER),
        (lambda buffer, new: np.copyto(buffer.numpy(), new.numpy()), X),
        (lambda buffer, new: setattr(buffer, "data", new), OTHER),
    ]:
        write(layer.running_covariance, rows.mT.cov())
        with torch.profiler.profile() as profile:
            for _ in range(3):
                assert_maps_as_fitted(layer, rows, run)
        assert sum(event.name == "aten::_linalg_eigh" for event in profile.events()) == 1


@pytest.mark.parametrize("memory", [0.0, float("nan"), 1e-310, None])
def test_uninitialised_buffers_are_refused_until_they_are_reset(make, memory):
    layer = make().to("meta").to_empty(device="cpu")
    for buffer in layer.buffers():
        values = normal(buffer.numel()) if memory is None else torch.tensor(memory, dtype=X.dtype)
        buffer.view(-1).view(X.dtype).copy_(values)
    for training in (False, True):
        with pytest.raises(ValueError, match="reset_parameters"):
            layer.train(training)(X)
    layer.reset_parameters()
    assert_maps_as_fitted(layer, X)


def test_from_pretrained_loads_a_saved_layer_and_refuses_a_new_one(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Plain(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.linear = torch.nn.Linear(4, 4)
            self.white = Whitening(4) if config.whitens else None
            self.post_init()

    Plain(transformers.PretrainedConfig(whitens=False)).save_pretrained(tmp_path)
    model = Plain.from_pretrained(tmp_path, whitens=True)
    with pytest.raises(ValueError, match="reset_parameters"):
        model.white(X)
    model.white.reset_parameters()
    trained(model.white.train())
    model.save_pretrained(tmp_path)
    assert_maps_as_fitted(Plain.from_pretrained(tmp_path).white, X)


def test_a_pickle_names_only_the_public_class(make):
    layer = trained(make()).eval()
    data = pickle.dumps(layer, protocol=2)
    names = {name for _, name, _ in pickletools.genops(data) if str(name).startswith("gpupca")}
    assert names == {f"gpupca.nn {type(layer).__name__}"}
    assert_maps_as_fitted(pickle.loads(data), X)


def test_a_functional_call_leaves_the_statistics_alone(make):
    layer, other = make().eval(), trained(make(), X.float()).eval()
    before = copy.deepcopy(layer.state_dict())
    assert_near(torch.func.functional_call(layer, other.state_dict(), (X,)), other(X), 1e-12)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_an_exported_program_notices_new_correlations(make):
    layer = trained(make()).eval()
    layer.running_covariance[0, 1] = layer.running_covariance[1, 0] = 0
    with pytest.raises(RuntimeError, match=r"Call model.eval\(\) just before"):
        torch.export.export(layer, (X,)).module()(X)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("cast_back", [False, True])
@pytest.mark.parametrize(
    "prepare",
    [
        lambda layer, make: layer,
        lambda layer, make: layer.half(),
        lambda layer, make: copy.deepcopy(layer),
        lambda layer, make: pickle.loads(pickle.dumps(layer)),
        lambda layer, make: loaded(make(), layer.state_dict()),
    ],
    ids=["plain", "half", "deepcopy", "pickle", "assign"],
)
def test_a_cast_of_the_buffers_loses_nothing(make, prepare, dtype, cast_back):
    layer = prepare(trained(make(), X[:25]), make)
    cast_as_fsdp_does(layer, dtype)
    if cast_back:
        cast_as_fsdp_does(layer, torch.float64)
    assert_maps_as_fitted(trained(layer, X[25:]).eval(), X)


def loaded(layer, state):
    layer.load_state_dict(state, assign=True)
    return layer


@pytest.mark.parametrize("training", [False, True])
def test_a_compiled_layer_survives_a_cast(make, training):
    torch.compiler.reset()
    layer = trained(make()).train(training)
    cast_as_fsdp_does(layer, torch.bfloat16)
    assert_maps_as_fitted(layer, X, torch.compile(layer, backend="aot_eager"))


def test_statistics_that_exist_only_in_16_bits_are_refused(make):
    layer = make()
    cast_as_fsdp_does(layer, torch.bfloat16)
    layer.running_mean.copy_(X.mean(0))
    with pytest.raises(ValueError, match=r"running_mean.*bfloat16.*load_state_dict"):
        layer(X)
    layer.load_state_dict(trained(make()).state_dict())
    assert_maps_as_fitted(layer.eval(), X)


@pytest.fixture
def sharded(tmp_path):
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
    )

    def wrap(layer):
        torch.manual_seed(0)
        return FullyShardedDataParallel(
            torch.nn.Sequential(torch.nn.Linear(4, 4), layer),
            device_id=torch.device("cpu"),
            mixed_precision=MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16),
        )

    yield wrap
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*(FSDP|NO_SHARD)")
def test_training_under_fsdp_with_bfloat16_buffers(make, sharded):
    layer, seen = trained(make()), [X]
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().double()))
    model = sharded(layer)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for seed in range(3):
        model(normal(301, 4, seed=seed).float()).sin().sum().backward()
        assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())
        optimiser.step()
    state, rows = model.state_dict(), torch.cat(seen)
    assert state["1.num_rows_tracked"] == 943
    assert_near(state["1.running_mean"], rows.mean(0), 1e-12)
    assert_near(state["1.running_covariance"], rows.mT.cov(), 1e-12)


@pytest.mark.filterwarnings("ignore:.*(FSDP|NO_SHARD)")
def test_a_checkpoint_passes_through_fsdp_exactly(make, sharded):
    layer = make()
    sharded(layer).load_state_dict(sharded(trained(make())).state_dict())
    assert_maps_as_fitted(layer.eval(), X)
