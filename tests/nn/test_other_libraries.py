"""The layers work where PyTorch's own do: offloaded, wrapped, quantised, sharded, in `from_pretrained`."""

import copy

import pytest
import torch
import torch.distributed as dist
from helpers import assert_close
from layer_cases import HEADS, HIDDEN, OPTIONS, assert_same, inputs, make_layer, make_model

from chunked_attn import nn

IDS = torch.arange(10).view(2, 5)


@torch.no_grad()
def decoded(model, cache):
    return torch.cat([model(piece, cache=cache) for piece in IDS.split([3, 1, 1], 1)], 1)


@pytest.mark.parametrize("tied", [False, True])
def test_a_model_offloaded_by_accelerate(tied, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = make_model(tie_embeddings=tied)
    logits, tokens = model(IDS), model.generate(IDS, 3)
    accelerate.cpu_offload(model, "cpu")
    assert all(parameter.is_meta for parameter in model.parameters())

    assert_same(model(IDS), logits)
    assert torch.equal(model.generate(IDS, 3), tokens)
    pool = nn.Cache.allocate(model, 2, 5)
    pool.reset([0])
    assert_same(decoded(model, pool), logits)
    with pytest.raises(ValueError, match="offloaded"):
        model.save(tmp_path)
    with pytest.raises(ValueError, match="offloaded"):
        nn.to_log_linear(model.blocks[0].mixer)


@pytest.mark.parametrize("saved", [["q_conv1d", "o_norm"], ["conv1d"], ["mixer"]], ids=" ".join)
def test_modules_that_peft_wraps(saved):
    peft = pytest.importorskip("peft")
    model = make_model(["GatedDeltaNet", "Mamba2", "SoftmaxAttention"])
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["up_proj"], modules_to_save=saved), model)
    with torch.no_grad():
        copies = [parameter.mul_(2) for name, parameter in model.named_parameters() if "to_save" in name]
    assert copies
    for cache in (nn.Cache(), nn.Cache.allocate(model, 2, 5)):
        assert_same(decoded(model, cache), model(IDS))


class Quantised(torch.nn.Module):
    """A linear map that stores its weight in a narrow dtype and computes in its input's."""

    def __init__(self, linear, dtype):
        super().__init__()
        self.weight = torch.nn.Parameter((linear.weight * 64).to(dtype), requires_grad=False)
        self.bias = None

    def forward(self, x):
        return x @ (self.weight.to(x.dtype).T / 64)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(
    ("kind", "options"), [("SoftmaxAttention", {}), ("LinearAttention", {"feature_map": torch.sigmoid})]
)
@torch.no_grad()
def test_quantised_projections_leave_the_cache_in_the_inputs_dtype(kind, options, dtype):
    layer = make_layer(kind, dtype=torch.float32, use_short_conv=True, **options)
    x = inputs(2, 5, layer)
    for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
        setattr(layer, name, Quantised(getattr(layer, name), dtype))
    for cache in (nn.Cache(), nn.Cache.allocate(layer, 2, 5)):
        assert_close(torch.cat([layer(piece, cache=cache) for piece in x.split(4, 1)], 1), layer(x), 1e-5)
    if kind == "LinearAttention":
        assert_close(nn.to_log_linear(layer, 3)(x), layer(x), 1e-5)


def test_a_quantised_mamba2_is_not_converted():
    layer = make_layer("Mamba2", bias=False)
    layer.in_proj = Quantised(layer.in_proj, torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="before it is quantised"):
        nn.to_log_linear(layer)


@torch.no_grad()
def test_gates_in_fp32_do_not_widen_the_cache():
    layer = make_layer("GatedDeltaNet", dtype=torch.bfloat16)
    want, cache = nn.Cache.allocate(layer, 1, 1).nbytes, nn.Cache()
    layer.A_log.data = layer.A_log.float()  # the first parameter
    layer(torch.ones(1, 2, HIDDEN, dtype=torch.bfloat16), cache=cache)
    assert cache.nbytes == nn.Cache.allocate(layer, 1, 1).nbytes == want


@torch.no_grad()
def test_one_convolution_shared_by_q_and_k():
    model = make_model(["DeltaNet"])
    model.blocks[0].mixer.k_conv1d = model.blocks[0].mixer.q_conv1d
    assert_same(decoded(model, nn.Cache()), model(IDS))


def test_from_pretrained_initialises_what_the_file_lacks(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")

    class Host(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            kinds = ("LogLinearMamba2", "LogLinearGatedDeltaNet", "LogLinearKimiDeltaAttention")
            self.layers = torch.nn.ModuleList(getattr(nn, k)(HIDDEN, HEADS, **OPTIONS[k]) for k in kinds)
            self.layers.append(nn.MultiheadAttention(HIDDEN, HEADS, num_levels=3))
            self.post_init()

        def _init_weights(self, module):
            super()._init_weights(module)
            if isinstance(module, nn.Mamba2):
                torch.nn.init.constant_(module.dt_bias, 7)

    model, loaded = Host(transformers.PretrainedConfig()), {"layers.1.A_log": torch.full([HEADS], 5.0)}
    model.save_pretrained(tmp_path, state_dict=dict(loaded))
    empty_like = torch.empty_like

    def raw(x, **options):
        memory = empty_like(x, **options)
        memory.data.fill_(torch.nan)
        return memory

    monkeypatch.setattr(torch, "empty_like", raw)
    got = Host.from_pretrained(tmp_path).state_dict()
    assert [name for name, x in got.items() if not x.isfinite().all()] == []
    fixed = ("0.A_log", "0.dt_bias", ".D", ".L", "level_bias", "norm.weight", "in_proj_bias")
    want = {name: x for name, x in model.state_dict().items() if name.endswith(fixed)} | loaded
    torch.testing.assert_close({name: got[name] for name in want}, want)
    assert 0.2 < got["layers.1.q_conv1d.weight"].std() < 0.4  # uniform within ±0.5


def test_marking_a_layer_as_initialised_keeps_its_weights():
    trained = make_layer("LogLinearMamba2")
    assigned = copy.deepcopy(trained).to("meta")
    assigned.load_state_dict(copy.deepcopy(trained.state_dict()), assign=True)
    for layer in (assigned, copy.deepcopy(trained)):
        for module in layer.modules():
            module._is_hf_initialized = True
        torch.testing.assert_close(layer.state_dict(), trained.state_dict(), rtol=0, atol=0)


@pytest.fixture
def mesh():
    if not dist.is_available():
        pytest.skip("needs torch.distributed")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_a_sharded_model_keeps_its_parameter_groups_and_tied_head(mesh):
    from torch.distributed.fsdp import fully_shard

    def groups():
        names = {parameter: name for name, parameter in model.named_parameters()}
        found = nn.parameter_groups(model, 0.1)
        return {group["weight_decay"]: [names[p] for p in group["params"]] for group in found}

    model = make_model(["LogLinearMamba2", "LogLinearGatedDeltaNet"], tie_embeddings=True)
    model.blocks[0].mixer.out_proj.weight.requires_grad_(False)
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    matrices = [name for name, p in trainable.items() if p.ndim > 1 and not name.endswith((".L", "_bias"))]
    want, logits = {0.1: matrices, 0.0: [name for name in trainable if name not in matrices]}, model(IDS)
    assert groups() == want

    for module in (model.embedding, *model.blocks, model):
        fully_shard(module, mesh=mesh)
    assert groups() == want
    with torch.no_grad():
        assert_same(model(IDS), logits)
    with pytest.raises(ValueError, match="weight_decay must be at least 0"):
        nn.parameter_groups(model, -1)
