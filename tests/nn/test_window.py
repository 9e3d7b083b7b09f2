"""`SoftmaxAttention` with a window and sinks, against a dense mask."""

import pytest
import torch
from layer_cases import HEADS, HIDDEN, assert_same, gradients, inputs, make_layer, shake

from chunked_attn import nn

every_window = pytest.mark.parametrize(("window", "sinks"), [(1, 0), (4, 2), (3, 9), (64, 1)])


def windowed(window, sinks, device="cpu"):
    torch.manual_seed(0)
    layer = nn.SoftmaxAttention(HIDDEN, 4, 4, num_kv_heads=2, bias=True, window=window, sinks=sinks)
    return shake(layer).to(device, torch.float64)


def dense(layer, x):
    """x is [B,T,hidden_size]. Pairs of channels rotate as complex numbers."""
    t = torch.arange(x.shape[1], device=x.device)
    q, k, v = (project(x).unflatten(2, (-1, 4)) for project in (layer.q_proj, layer.k_proj, layer.v_proj))
    turn = (1j * t[:, None, None] * x.new_tensor([1, 0.01])).exp()
    q, k = (torch.complex(*y.chunk(2, -1)) * turn for y in (q, k))
    scores = torch.einsum("bthd,bshd->bhts", q, k.conj().repeat_interleave(2, 2)).real / 2
    hidden = (t > t[:, None]) | ((t <= t[:, None] - layer.window) & (t >= layer.sinks))
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return layer.o_proj(torch.einsum("bhts,bshd->bthd", weights, v.repeat_interleave(2, 2)).flatten(2))


@every_window
def test_rows_and_a_carried_state_with_gradients(window, sinks, device):
    layer = windowed(window, sinks, device)
    x = inputs(2, 19, layer)

    def carried(x):
        first = layer(x[:, :6], next_cache=(cache := nn.Cache()))
        return torch.cat([first, layer(x[:, 6:], cache=cache, next_cache=nn.Cache())], 1)

    want = gradients(layer, x, call=lambda x: dense(layer, x))
    assert_same(gradients(layer, x), want)
    assert_same(gradients(layer, x, call=carried), want)


@every_window
@torch.no_grad()
def test_packed_sequences_are_alone_even_beside_nan(window, sinks, device):
    layer = windowed(window, sinks, device)
    x = inputs(1, 33, layer)
    x[:, 13:16] = x[:, 30:] = torch.nan
    y = layer(x, cu_seqlens=[0, 0, 13, 16, 16, 17, 30, 30])
    for own in (slice(13), slice(16, 17), slice(17, 30)):
        assert_same(y[:, own], dense(layer, x[:, own]))
    assert not y[:, 30:].any()


@every_window
@torch.no_grad()
def test_a_cache_of_fixed_size_takes_any_length(window, sinks, device):
    layer = windowed(window, sinks, device)
    x, pool = inputs(2, 24, layer), nn.Cache.allocate(layer, 2, max_length=1)
    assert_same(
        torch.cat([layer(y, cache=pool) for y in x.split([1, 2, 9, 1, 1, 10], 1)], 1), dense(layer, x)
    )
    assert pool.nbytes == 2 * ((window + sinks) * 2 * 2 * 4 * 8 + 8)


@torch.no_grad()
def test_steps_compile_once(device):
    torch.compiler.reset()
    layer = make_layer("SoftmaxAttention", device, window=2, sinks=1)
    x, pool = inputs(2, 6, layer), nn.Cache.allocate(layer, 2, max_length=1)
    step = torch.compile(layer, fullgraph=True, backend="eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same(torch.cat([step(y.clone(), cache=pool) for y in x.split(1, 1)], 1), layer(x))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": 2.0}, TypeError, "window must be an int"),
        ({"window": 2, "sinks": -1}, ValueError, "sinks must be at least 0"),
        ({"sinks": 4}, ValueError, "needs a window"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        nn.SoftmaxAttention(HIDDEN, HEADS, **options)
