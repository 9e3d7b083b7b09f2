"""Launching and calling kernels, with the types that the compiler would give their values."""

import ast
import builtins
import functools
import inspect
import itertools
import math
import random
import sys
import textwrap
import types

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder
from triton.runtime.jit import mangle_type

from . import log
from .arithmetic import as_tensor, numpy_type
from .errors import BadHint, StrictError
from .memory import memory

GRID_LIMITS = (2**31 - 1, 65535, 65535)
to_tensor = interpreter.interpreter_semantic.to_tensor


def _assigned(value):
    """A number becomes a run-time value when it is assigned to a name that is not marked constexpr."""
    if isinstance(value, (int, float, tl.constexpr)):
        return to_tensor(value, False)
    return value


def _unpacked(values):
    return [_assigned(value) for value in values]


def _range(arg1, arg2=None, step=None, **pipelining_hints):
    """The index is a run-time integer: it wraps around at 32 bits unless one of the bounds has 64."""
    bounds = ((0, arg1) if arg2 is None else (arg1, arg2)) + (1 if step is None else step,)
    dtypes = [to_tensor(bound).dtype for bound in bounds]
    dtype = functools.reduce(interpreter.interpreter_semantic.integer_promote_impl, dtypes)
    for index in range(*bounds):
        yield tl.tensor(TensorHandle(np.array([index], numpy_type(dtype)), dtype), dtype)


def _extreme(name, elementwise):
    def extreme(*values):
        if any(isinstance(value, tl.tensor) for value in values):
            return functools.reduce(getattr(tl, elementwise), values)
        return getattr(builtins, name)(*values)

    return extreme


def _logical(is_or, *operands):
    """`and` and `or` stop early only at compile time. On run-time values they work by element."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) == is_or:
            return value
    if not tensors:
        return value
    return functools.reduce(tl.tensor.logical_or if is_or else tl.tensor.logical_and, tensors)


SCOPE = {
    "_logical": _logical,
    "_assigned": _assigned,
    "_unpacked": _unpacked,
    "range": _range,
    "min": _extreme("min", "minimum"),
    "max": _extreme("max", "maximum"),
}


class _Rewriter(ast.NodeTransformer):
    def visit_BoolOp(self, node):
        no_arguments = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(no_arguments, self.visit(value)) for value in node.values]
        is_or = ast.Constant(isinstance(node.op, ast.Or))
        return ast.copy_location(ast.Call(ast.Name("_logical", ast.Load()), [is_or, *operands], []), node)

    def visit_Assign(self, node):
        wrapper = "_unpacked" if isinstance(node.targets[0], ast.Tuple) else "_assigned"
        node.value = ast.Call(ast.Name(wrapper, ast.Load()), [self.visit(node.value)], [])
        return node


@functools.cache
def _rewritten(function):
    """`function` as a closure over SCOPE, which leaves its module's globals and its line numbers alone."""
    lines, first_line = inspect.getsourcelines(function)
    definition = ast.parse(textwrap.dedent("".join(lines))).body[0]
    ast.increment_lineno(definition, first_line - 1)
    definition.decorator_list = []
    scope = {name: value for name, value in SCOPE.items() if name not in function.__globals__}
    scope.update(inspect.getclosurevars(function).nonlocals if function.__closure__ else {})
    module = ast.parse(f"def bind({', '.join(scope)}): return {definition.name}")
    module.body[0].body.insert(0, _Rewriter().visit(definition))
    code = compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec")
    namespace = {}
    exec(code, function.__globals__, namespace)
    return namespace["bind"](**scope)


def _argument(name, value, annotation=None):
    if isinstance(value, torch.Tensor):
        dtype = tl.str_to_ty(mangle_type(value), None)
        return as_tensor(np.array(memory.pointer_to(name, value), np.int64), dtype)
    if isinstance(value, tuple):
        fields = getattr(value, "_fields", range(len(value)))
        items = [_argument(f"{name}.{field}", item) for field, item in zip(fields, value, strict=True)]
        return value._make(items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, (int, float)):
        dtype = annotation or (tl.int1 if isinstance(value, bool) else tl.str_to_ty(mangle_type(value), None))
        return as_tensor(np.array(value, numpy_type(dtype)), dtype)
    return value


@functools.cache
def _parameters(function):
    """The signature, and for each parameter tl.constexpr, the dtype that it is declared with, or None."""
    signature = inspect.signature(function)
    kinds = {}
    for name, parameter in signature.parameters.items():
        annotation = parameter.annotation
        declared = (
            getattr(tl, annotation.rpartition(".")[2], None) if isinstance(annotation, str) else annotation
        )
        kinds[name] = declared if declared is tl.constexpr or isinstance(declared, tl.dtype) else None
    return signature, kinds


def _programs(sizes):
    count = math.prod(sizes)
    if not 0 < log.sample_size < count:
        return itertools.product(*map(range, sizes))
    chosen = [0, count - 1, *random.Random(count).sample(range(1, count - 1), log.sample_size - 2)]
    return zip(*np.unravel_index(chosen, sizes), strict=True)


def _run(kernel, *args, grid, warmup, **kwargs):
    if warmup:
        return
    signature, kinds = _parameters(kernel.fn)
    options = {"num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion"} - kinds.keys()
    bound = signature.bind(*args, **{name: value for name, value in kwargs.items() if name not in options})
    bound.apply_defaults()
    grid = tuple(grid(bound.arguments) if callable(grid) else grid)
    sizes = grid + (1,) * (3 - len(grid))
    if any(not 0 <= size <= limit for size, limit in zip(sizes, GRID_LIMITS, strict=True)):
        raise StrictError(f"{kernel.__name__} has the grid {grid}, but CUDA allows at most {GRID_LIMITS}")
    launch = log.Launch(kernel.__name__, grid)
    for launches in log.open_logs:
        launches.append(launch)
    function = _rewritten(kernel.fn)
    memory.begin_launch(launch)
    try:
        arguments = {
            name: value if kinds[name] is tl.constexpr else _argument(name, value, kinds[name])
            for name, value in bound.arguments.items()
        }
        interpreter_builder.set_grid_dim(*sizes)
        with np.errstate(all="ignore"):
            for program in _programs(sizes):
                interpreter_builder.grid_idx = program
                memory.begin_program()
                function(**arguments)
    finally:
        memory.end_launch()


def _truth(tensor):
    if sys._getframe(1).f_globals["__name__"] in ("triton.language.core", "triton.language.semantic"):
        return True  # Triton's front end asks whether an optional argument was given, not for its value
    if tensor.handle.data.size != 1:
        raise StrictError("a block has no truth value: use &, |, ~ and tl.where")
    return bool(tensor.handle.data.item())


def _multiple_of(input, values):
    # On a block the hint is about runs of consecutive values, which only the compiler's analysis knows.
    if isinstance(input, tl.tensor) and input.type.is_int() and input.handle.data.item() % int(values):
        raise BadHint(f"{memory.launch.kernel} calls {input.handle.data.item()} a multiple of {values}")
    return input


def install():
    # Once and for good. Triton would do it again at each launch and at each call of a helper.
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    InterpretedFunction.run = _run
    InterpretedFunction.__call__ = lambda helper, *args, **kwargs: _rewritten(helper.fn)(*args, **kwargs)
    tl.range, tl.multiple_of = _range, _multiple_of
    tl.tensor.__bool__ = _truth
    tl.tensor.__index__ = lambda tensor: int(tensor.handle.data.item())
