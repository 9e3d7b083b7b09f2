"""The bf16 kernels on a pretrained model's q, k and v, which have outliers and a large common part."""

import pytest
import torch
from checkout import ROOT
from helpers import GATED, check, make_call

from bench.harness.variant import Variant

pytest.importorskip("triton")
transformers = pytest.importorskip("transformers")

MODEL, LAYER, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 12, 200


@pytest.fixture(scope="module")
def activations():
    """Of one layer on the licence's text, after the rotary positions: [1,T,3,64] each."""
    seen = {}

    def noting(module, q, k, v, *args, **options):
        # Three query heads share each key head. One of them is enough.
        seen.update(q=q[:, ::3], k=k, v=v)
        return transformers.AttentionInterface()["sdpa"](module, q, k, v, *args, **options)

    transformers.AttentionInterface.register("noting", noting)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModel.from_pretrained(
            MODEL, num_hidden_layers=LAYER + 1, dtype=torch.float32, attn_implementation="noting"
        )
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be had: {error}")
    ids = tokenizer((ROOT / "LICENSE").read_text(), return_tensors="pt").input_ids[:, :TOKENS]
    with torch.no_grad():
        model(ids)
    return {name: x.transpose(1, 2).bfloat16() for name, x in seen.items()}


@pytest.mark.parametrize("variant", GATED)
def test_within_the_documented_limits(variant, activations, device):
    # The model has no gates or level scales, so those are random.
    call = make_call(variant, device, T=TOKENS, G=3, H=3, K=64, V=64, qk_l2norm=Variant.named(variant).delta)
    call |= {name: x.to(device) for name, x in activations.items()}
    check(call, "triton", chunk_size=64, segment=2)
