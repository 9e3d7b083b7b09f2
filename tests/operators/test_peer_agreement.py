"""The same numbers as other libraries' plain PyTorch implementations, gradients included."""

import inspect
from types import SimpleNamespace

import pytest
from helpers import assert_results_close, cotangents, make_call, run, tolerance


def assert_agrees(peer, call, backend, final=True):
    grads = cotangents(call, final)
    want = run(call, grads, SimpleNamespace(linear_attention=peer, log_linear_attention=peer))
    assert_results_close(run(call, grads, backend=backend, chunk_size=64), want, tolerance(call))


def naive(name):
    return pytest.importorskip(f"fla.ops.{name}.naive")


def test_fla_linear_attention(backend, device):
    peer = naive("linear_attn").naive_recurrent_linear_attn
    assert_agrees(peer, make_call("linear", device, G=2, H=2, seen=0), backend)


def test_fla_normalized_linear_attention(backend, device):
    peer = naive("linear_attn").naive_recurrent_linear_attn
    assert_agrees(peer, make_call("linear", device, normalize=True), backend, final=False)


def test_fla_simple_gla(backend, device):
    peer = naive("simple_gla").naive_recurrent_simple_gla
    assert_agrees(peer, make_call("gated", device, G=2, H=2, seen=0), backend)


def test_fla_delta_rule(backend, device):
    recurrence = naive("delta_rule").delta_rule_recurrence

    def peer(q, k, v, beta, **states):
        o, state = recurrence(*(x.transpose(1, 2) for x in (q, k, v, beta)), **states)
        return o.transpose(1, 2), state

    assert_agrees(peer, make_call("delta", device, G=2, H=2, seen=0), backend)


def test_fla_gated_delta_rule(backend, device):
    peer = naive("gated_delta_rule").naive_recurrent_gated_delta_rule
    assert_agrees(peer, make_call("gated_delta", device, G=2, H=2, seen=0), backend)


def test_fla_gla(device):
    recurrence = naive("gla").naive_recurrent_gla

    def peer(g, **rest):
        return recurrence(gk=g, **rest)

    assert_agrees(peer, make_call("gla", device, G=2, H=2, seen=0), "torch")


def test_fla_kda(device):
    assert_agrees(naive("kda").naive_recurrent_kda, make_call("kda", device, G=2, H=4, seen=0), "torch")


def test_fla_log_linear_attention(backend, device):
    dense = naive("log_linear_attn").naive_log_linear_attn

    def peer(output_final_state, **call):
        return dense(**call), None

    assert_agrees(peer, make_call("log_gated", device, T=256, H=2, L=9, scale=1.0), backend, final=False)


@pytest.mark.parametrize("name", ["torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"])
def test_transformers_gated_deltanet(name, backend, device):
    model = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    fallback = inspect.unwrap(getattr(model, name))  # its decorator would call installed kernels instead

    def peer(q, k, v, qk_l2norm, **rest):
        return fallback(q, k, v, use_qk_l2norm_in_kernel=qk_l2norm, **rest)

    assert_agrees(peer, make_call("gated_delta", device, G=2, H=2, seen=0, qk_l2norm=True), backend)
