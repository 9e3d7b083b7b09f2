"""`record_release.py FOLDER` saves what users of the importable version may have written or stored.

Run it once for a release, into a new folder of stored/. Never rewrite a folder: it stands for users' files.
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

import torch

import chunked_attn
from chunked_attn import FenwickState, nn

MODULES = [
    "",
    ".reference",
    ".cost",
    ".nn",
    ".distributed",
    ".integrations.fla",
    ".integrations.transformers",
]
HIDDEN, HEADS, LEVELS = 8, 2, 3
LAYERS = {
    "LinearAttention": {"normalize": True, "bias": True},
    "LogLinearAttention": {"num_levels": LEVELS, "use_short_conv": True, "use_gate": True},
    "Mamba2": {"state_size": 4},
    "LogLinearMamba2": {"state_size": 4, "n_groups": 2, "num_levels": LEVELS},
    "DeltaNet": {"allow_neg_eigval": True},
    "GatedDeltaNet": {"conv_bias": True},
    "LogLinearGatedDeltaNet": {"num_levels": LEVELS, "level_bias": True},
    "SoftmaxAttention": {"num_kv_heads": 1, "use_short_conv": True},
    "MultiheadAttention": {"batch_first": True, "num_levels": LEVELS},
}


def parameters(function):
    """[name, kind, default] for each, where a default of None means that there is none."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures(module):
    """The parameters of its public functions, classes and methods, by name. A property has None."""
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        if callable(value):
            found[name] = parameters(value)
        for attribute, member in inspect.getmembers(value) if inspect.isclass(value) else ():
            ours = getattr(getattr(member, "fget", member), "__module__", None) or ""
            # A layer's other methods, and those that torch declares, are hooks for a base class.
            inherited = name in LAYERS or hasattr(torch.nn.Module, attribute)
            hook = inherited and attribute not in ("forward", "reset_parameters")
            if ours.startswith("chunked_attn") and not attribute.startswith("_") and not hook:
                found[f"{name}.{attribute}"] = parameters(member) if callable(member) else None
    return found


def schemas():
    return sorted(str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("chunked_attn::"))


class Operators(torch.nn.Module):
    def forward(self, q, k, v, scales, g, beta, state, cu_seqlens):
        options = {"g": g, "output_final_state": True, "cu_seqlens": cu_seqlens}
        flat = chunked_attn.linear_attention(q.exp(), k.exp(), v, normalize=True, **options)
        return flat, chunked_attn.log_linear_attention(
            q, k, v, scales, beta=beta, qk_l2norm=True, initial_state=state, **options
        )


class Decoding(torch.nn.Module):
    def forward(self, q, k, v, scales, g, beta, state, slots):
        return chunked_attn.decode_step(state, q, k, v, scales, g=g, beta=beta, qk_l2norm=True, slots=slots)


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent, self.softmax = new_layer("Mamba2"), new_layer("SoftmaxAttention")

    def forward(self, x, cu_seqlens):
        return self.softmax(self.recurrent(x, cu_seqlens=cu_seqlens), cu_seqlens=cu_seqlens)


def new_layer(kind):
    layer = getattr(nn, kind)(HIDDEN, HEADS, **LAYERS[kind])
    for parameter in layer.parameters():  # ones and zeros would hide a swapped name
        parameter.data.add_(0.2 * torch.randn_like(parameter))
    return layer


def layer_output(layer, x):
    return layer(x, x, x, is_causal=True)[0] if isinstance(layer, nn.MultiheadAttention) else layer(x)


def outcome(program, inputs, gradients):
    """What the program returns, its inputs afterwards, and their gradients, as a flat list of tensors."""
    tree = torch.utils._pytree
    inputs = tree.tree_map(lambda x: x.clone().requires_grad_(gradients and x.is_floating_point()), inputs)
    outputs, leaves = tree.tree_leaves(program(*inputs)), tree.tree_leaves(inputs)
    if gradients:
        sum(x.sin().sum() for x in outputs).backward()
    return [x.detach() for x in outputs + leaves] + [x.grad for x in leaves if x.requires_grad]


def export(module, inputs, path):
    program = torch.export.export(module, inputs)
    for node in program.graph.nodes:  # these hold the paths of source files
        for key in ("stack_trace", "from_node", "nn_module_stack", "torch_fn"):
            node.meta.pop(key, None)
    program.example_inputs = None
    torch.export.save(program, path)


def record(folder):
    folder.mkdir()
    modules = [importlib.import_module(f"chunked_attn{name}") for name in MODULES]
    surface = {"schemas": schemas(), "signatures": {m.__name__: signatures(m) for m in modules}}
    (folder / "surface.json").write_text(json.dumps(surface, separators=(",", ":")).replace("]],", "]],\n"))

    torch.manual_seed(0)
    tokens = (*torch.randn(3, 1, 9, HEADS, 4), torch.rand(1, 9, HEADS, LEVELS))
    tokens = tuple(x.clone() for x in (*tokens, -torch.rand(1, 9, HEADS), torch.rand(1, 9, HEADS)))
    state = FenwickState(torch.randn(2, LEVELS, HEADS, 4, 4), torch.tensor([3, 6]))
    x, cu_seqlens = torch.randn(1, 9, HIDDEN), torch.tensor([0, 2, 9])
    programs = {
        "operators": (Operators(), (*tokens, state, cu_seqlens), True),
        "decoding": (Decoding(), (*(t[0, :2].clone() for t in tokens), state, torch.tensor([1, 0])), False),
        "layers": (Layers(), (x, cu_seqlens), True),
    }
    saved = {"torch": str(torch.__version__), "x": x, "programs": {}, "layers": {}}
    for name, (module, inputs, gradients) in programs.items():
        saved["programs"][name] = inputs, gradients, outcome(module, inputs, gradients)
        export(module, inputs, folder / f"{name}.pt2")
    for kind, options in LAYERS.items():
        layer = new_layer(kind)
        saved["layers"][kind] = (HIDDEN, HEADS), options, layer.state_dict(), layer_output(layer, x).detach()

    _, state = chunked_attn.log_linear_attention(*(t[:, :7] for t in tokens[:4]), output_final_state=True)
    saved["continuation"] = state, tokens[:4]
    torch.save(saved, folder / "tensors.pt")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
