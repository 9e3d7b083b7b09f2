"""After a call that fails, the retry is right, or the cache refuses all use until it is reset."""

import io
from contextlib import contextmanager

import pytest
import torch
from layer_cases import assert_same, contents, every_layer, inputs, make_layer, make_model

from chunked_attn import nn

IDS = torch.arange(10).view(2, 5)
KINDS = ["LogLinearMamba2", "SoftmaxAttention", "GatedDeltaNet"]
both_caches = pytest.mark.parametrize("pool", [False, True], ids=["growing", "pool"])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def make_cache(module, pool):
    return nn.Cache.allocate(module, 2, 8) if pool else nn.Cache()


@contextmanager
def failing_in(module, error=KeyboardInterrupt):
    def fail(*_):
        raise error

    with module.register_forward_pre_hook(fail), pytest.raises(error):
        yield


def assert_unusable(cache, *calls):
    for call in (*calls, cache.clone, lambda: cache.reorder([1, 0]), lambda: torch.save(cache, io.BytesIO())):
        with pytest.raises(ValueError, match=r"half advanced.*reset\(\)"):
            call()


@both_caches
@pytest.mark.parametrize(("start", "end"), [(0, 3), (3, 5), (3, 4)], ids=["first", "prefill", "step"])
@pytest.mark.parametrize(
    ("where", "error"), [("blocks.2", KeyboardInterrupt), ("lm_head", torch.OutOfMemoryError)]
)
def test_a_model_that_failed_halfway_is_refused_until_reset(where, error, start, end, pool):
    model = make_model(KINDS)
    cache, layer = make_cache(model, pool), model.blocks[0].mixer
    if start:
        model(IDS[:, :start], cache=cache)
    with failing_in(model.get_submodule(where), error):
        model(IDS[:, start:end], cache=cache)
    cache.reset([0])  # the other row is still half advanced
    assert_unusable(cache, lambda: model(IDS, cache=cache), lambda: layer(inputs(2, 1, layer), cache=cache))
    cache.reset()
    assert_same(model(IDS, cache=cache), model(IDS))


@both_caches
def test_a_model_that_failed_before_it_wrote_can_try_again(pool):
    model = make_model(KINDS)
    cache = make_cache(model, pool)
    model(IDS[:, :3], cache=cache)
    for end, where in ((4, "in_proj"), (5, "out_proj")):  # a prefill writes last
        with failing_in(model.blocks[0].mixer.get_submodule(where)):
            model(IDS[:, 3:end], cache=cache)
    assert_same(model(IDS[:, 3:], cache=cache), model(IDS)[:, 3:])


@every_layer
def test_a_layer_that_failed_in_a_step_is_refused(kind):
    layer = make_layer(kind)
    x, cache = inputs(2, 4, layer), make_cache(layer, pool=True)
    layer(x[:, :3], cache=cache)
    with failing_in(layer.out_proj if "Mamba" in kind else layer.o_proj):
        layer(x[:, 3:], cache=cache)
    assert_unusable(cache, lambda: layer(x[:, 3:], cache=cache))


@pytest.mark.parametrize(
    ("method", "operation"), [("reorder", "index_select"), ("reset", "index_fill_")], ids=["reorder", "reset"]
)
def test_an_interrupted_reorder_or_reset_is_refused(method, operation, monkeypatch):
    model = make_model(KINDS)
    cache, original, calls = make_cache(model, pool=True), getattr(torch.Tensor, operation), iter(range(4))
    model(IDS, cache=cache)

    def four_times(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return original(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.Tensor, operation, four_times)
        getattr(cache, method)([1, 0])
    assert_unusable(cache, lambda: model(IDS[:, :1], cache=cache))


@both_caches
@pytest.mark.parametrize("last", ["call", "reorder", "clone", "load"])
def test_a_cache_from_inference_mode_goes_on_outside_it(last, pool):
    model = make_model(KINDS)
    with torch.inference_mode():
        cache = make_cache(model, pool)
        model(IDS[:, :3], cache=cache)
        if last == "reorder":
            cache.reorder([0, 1])
        elif last == "clone":
            cache = cache.clone()
        elif last == "load":
            torch.save(cache, file := io.BytesIO())
            cache = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    addresses = [x.data_ptr() for x in contents(cache).values()]
    steps = [model(IDS[:, 3:4], cache=cache)]
    with torch.inference_mode():
        steps.append(model(IDS[:, 4:], cache=cache))
    assert_same(torch.cat(steps, 1), model(IDS)[:, 3:])
    cache.reset()
    assert_same(model(IDS, cache=cache), model(IDS))
    assert not pool or [x.data_ptr() for x in contents(cache).values()] == addresses
