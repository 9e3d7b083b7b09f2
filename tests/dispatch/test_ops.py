"""The registered ops under the rest of PyTorch: opcheck, compile, export, autocast and checkpointing."""

import io

import pytest
import torch
from helpers import assert_close, attend, check, cotangents, make_call, run, tokens, values_of
from torch.utils.checkpoint import checkpoint

import chunked_attn
from chunked_attn import FenwickState, _ops, decode_step, decode_steps

CASES = {
    "plain": ("linear", {"B": 2, "T": 9}),
    "normalized": ("gated", {"T": 9, "normalize": True, "seen": 0}),
    "everything": ("log_gated_delta", {"packed": [9], "seen": [3], "L": 3, "qk_l2norm": True}),
}


@pytest.fixture(params=CASES)
def call(request, device):
    variant, options = CASES[request.param]
    return make_call(variant, device, **options)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def op_tensors(call):
    state = call.get("initial_state")
    buckets = state.unsqueeze(1) if isinstance(state, torch.Tensor) else values_of(state)
    per_token = [call.get(name) for name in ("q", "k", "v", "level_scales", "g", "beta")]
    return [*per_token, buckets, getattr(state, "lengths", None), call.get("cu_seqlens")]


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


class Compiled:
    """The operators, compiled, in the place of the package."""

    def __init__(self, **options):
        for name in ("linear_attention", "log_linear_attention"):
            setattr(self, name, torch.compile(getattr(chunked_attn, name), fullgraph=True, **options))


def test_opcheck(call, backend):
    tensors = op_tensors(call)
    normalize, final = call.get("normalize", False), "initial_state" in call
    options = (None, True, normalize, call.get("qk_l2norm", False))
    o, state, denominator = _ops.forward(*tensors, *options, final, None, backend)
    saved = (o, denominator) if normalize else (None, None)
    grads = (torch.ones_like(o), torch.ones_like(state) if final else None)
    torch.library.opcheck(_ops.backward, (*grads, *saved, *tensors, *options, None, backend))
    leaves = [x.requires_grad_() if x is not None and x.is_floating_point() else x for x in tensors]
    torch.library.opcheck(_ops.forward, (*leaves, *options, final, None, backend))


@pytest.mark.parametrize("variant", ["gated", "log_gated_delta"])
def test_opcheck_decode(variant, backend, device):
    *per_token, state, lengths, _ = op_tensors(tokens(make_call(variant, device, B=2, T=1, L=3, seen=4), 0))
    slots = torch.tensor([1, -1], device=device)
    torch.library.opcheck(_ops.decode, (state, lengths, *per_token, slots, None, False, False, backend))


def test_compile(call, backend):
    grads = cotangents(call)
    got = run(call, grads, Compiled(backend="aot_eager"), backend=backend)
    assert_same(got, run(call, grads, backend=backend))


def test_one_graph_serves_every_length(backend, device):
    compiled = Compiled(backend="aot_eager", dynamic=True)
    for length, stance in ((21, "default"), (70, "fail_on_recompile")):
        call = make_call("log_gated", device, T=length, L=4, seen=3, scale=0.5, chunk_size=64)
        grads = cotangents(call)
        with torch.compiler.set_stance(stance):
            got = run(call, grads, compiled, backend=backend)
        assert_same(got, run(call, grads, backend=backend))


@pytest.mark.parametrize("variant", ["gated", "log_gated_delta"])
def test_inductor_decodes_in_place(variant, backend, device):
    call = tokens(make_call(variant, device, B=2, T=1, L=4, seen=4), 0)
    state = call.pop("initial_state")
    twin = state.clone()
    compiled = torch.compile(decode_step, fullgraph=True)
    for _ in range(2):
        assert_same(compiled(state, **call, backend=backend), decode_step(twin, **call, backend=backend))
    assert_same(values_of(state), values_of(twin))
    if "level_scales" in call:
        assert state.lengths.tolist() == [6, 6]


def test_one_graph_serves_every_count_of_states_and_of_steps(device):
    def serve(x, counts, width, advance):
        o, states = chunked_attn.log_linear_attention(x, x, x, x[..., :3], states_after=counts)
        draft = x[:1, :width].repeat(len(states), 1, 1, 1)
        steps = decode_steps(states, draft, draft, draft, draft[..., :3], advance=advance)
        return o, steps, states.buckets, states.lengths

    compiled = torch.compile(serve, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, cuts, width, advance, stance in ((9, 5, 6, 4, "default"), (12, 3, 7, 5, "fail_on_recompile")):
        x = make_call("linear", device, B=2, T=length)["q"]
        counts = torch.arange(-1, 2 * cuts - 1, device=device).view(2, cuts).clone()
        with torch.compiler.set_stance(stance):
            got = compiled(x, counts, width, advance)
        assert_same(got, serve(x, counts, width, advance))


def test_exported_program_saves_and_keeps_its_backward(backend, device):
    class Model(torch.nn.Module):
        def forward(self, x, state):
            return chunked_attn.log_linear_attention(
                x, x, x, x[..., :3], initial_state=state, output_final_state=True, backend=backend
            )

    state = FenwickState.zeros(1, 3, 1, 16, 16, device=device)
    shapes = ({1: torch.export.Dim("T")}, [None, None])
    program = torch.export.export(
        Model(), (make_call("linear", device, T=8)["q"], state), dynamic_shapes=shapes
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    results = []
    for model in (torch.export.load(file).module(), Model()):
        x = make_call("linear", device, T=13)["q"].requires_grad_()
        o, final = model(x, state)
        results.append((o, final.buckets, final.lengths, torch.autograd.grad(o.sum(), x)))
    assert_same(*results)


def test_autocast_casts_q_k_and_v_alone(backend, device):
    call = make_call("log_gated_delta", device, T=20, L=4, seen=2)
    call["k"] = call["k"].bfloat16()
    grads = cotangents(call)
    want = run(call | {name: call[name].bfloat16() for name in "qv"}, grads, backend=backend)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        got = run(call, grads, backend=backend)
    assert (got["o"].dtype, got["state"].dtype, got["dq"].dtype) == (torch.bfloat16, *[torch.float32] * 2)
    assert_same(got, want | {name: want[name].float() for name in ("dq", "dv")})


def test_autocast_leaves_fp64(device):
    with torch.autocast(device.type, dtype=torch.bfloat16):
        check(make_call("gated", device, T=20, dtype=torch.float64), "torch")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, device, reentrant):
    call = make_call("log_gated", device, T=20, L=4)
    leaves = [x.requires_grad_() for x in call.values()]

    def loss(*xs):
        return attend(dict(zip(call, xs, strict=True)), backend=backend)[0].square().sum()

    checkpoint(loss, *leaves, use_reentrant=reentrant).backward()
    assert_same([x.grad for x in leaves], list(torch.autograd.grad(loss(*leaves), leaves)))


@pytest.mark.parametrize("used", ["o", "state"])
def test_gradient_through_one_result_alone(backend, device, used):
    call = make_call("gated", device, T=20)
    k = call["k"].requires_grad_()
    grads = []
    for module, options in ((chunked_attn, {"backend": backend}), (chunked_attn.reference, {})):
        o, state = attend(call, module, output_final_state=True, **options)
        grads += torch.autograd.grad((o if used == "o" else state).sum(), k)
    assert_close(*grads, 1e-4)


def test_second_derivative_is_refused(backend, device):
    call = make_call("linear", device, T=5)
    q, k = call["q"].requires_grad_(), call["k"].requires_grad_()
    (dq,) = torch.autograd.grad(attend(call, backend=backend)[0].sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match=r"first derivatives only.*reference"):
        torch.autograd.grad(dq.sum(), k)


def test_decode_runs_with_grad_enabled_but_refuses_backward():
    call = tokens(make_call("linear", T=1), 0)
    want = decode_step(torch.zeros(1, 1, 16, 16), **call)
    call["q"].requires_grad_()
    state = torch.zeros(1, 1, 16, 16)
    o = decode_step(state, **call)
    assert torch.equal(o, want)
    assert not state.requires_grad
    with pytest.raises(RuntimeError, match="decode_step has no gradient"):
        o.sum().backward()


def test_backward_notices_a_state_that_decode_changed(backend, device):
    call = make_call("gated", device, T=3, seen=0)
    call["q"].requires_grad_()
    o, _ = attend(call, backend=backend)
    with torch.no_grad():
        decode_step(call.pop("initial_state"), **tokens(call, 0), backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        o.sum().backward()


def test_decode_in_inference_mode(backend, device):
    call = make_call("log_gated", device, T=1, L=3)
    with torch.inference_mode():
        state = FenwickState.zeros(1, 3, 1, 16, 16, device=device)
        o = decode_step(state, **tokens(call, 0), backend=backend)
    assert_close(o, attend(call, chunked_attn.reference)[0][:, 0], 1e-5)


def test_meta_tensors():
    o, state = attend(make_call("log_gated", "meta", packed=[3, 4], H=2, V=5, L=6), output_final_state=True)
    assert (o.shape, state.buckets.shape, state.lengths.shape) == ((1, 7, 2, 5), (2, 6, 2, 16, 5), (2,))
