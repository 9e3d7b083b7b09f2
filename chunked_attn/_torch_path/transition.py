"""What a run of tokens does to a state S: it becomes P S + N. P is diagonal, or dense with beta.

`apply` is P N, and `P.then(x)` is x P: P acts on a state first, then x. Rows of queries count as a dense
map too, from a state to outputs. Gradients are plain tensors with the shape of `entries`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from chunked_attn._torch_path.common import flush, flush_values, transposed


@dataclass(eq=False)
class Node:
    """A run of chunks, and the sums of its gradients so far. None stands for zero in those."""

    level: int  # the column of the level scales that weighs it
    written: Tensor  # N: [n,K,V]
    transition: "Transition | None"  # P, or None if nothing lies behind
    dwritten: Tensor | None = None
    dtransition: Tensor | None = None

    @cached_property
    def transposed_written(self) -> Tensor:
        return transposed(self.written)

    def rows(self, index: Tensor) -> "Node":
        """Some of the n rows and heads."""
        transition = self.transition and type(self.transition)(self.transition.entries[index])
        return Node(self.level, self.written[index], transition)


def add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """total += a b"""
    return torch.bmm(a, b) if total is None else total.baddbmm_(a, b)


def _add_scaled(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """total += a ⊙ b"""
    return a * b if total is None else total.addcmul_(a, b)


class Diagonal(NamedTuple):
    entries: Tensor  # [n,1,K], or [n,1,1] for a multiple of the identity

    def apply(self, node: Node, total: Tensor | None = None) -> Tensor:
        """total += P N"""
        return _add_scaled(total, self.entries.mT, node.written)

    def apply_backward(self, node: Node, dtotal: Tensor) -> Tensor:
        """Adds to the node's dN, and returns dP."""
        column = self.entries.mT
        node.dwritten = _add_scaled(node.dwritten, column, dtotal)
        return (dtotal * node.written).sum_to_size(column.shape).view_as(self.entries)

    def then(self, x: "Transition") -> "Transition":
        return type(x)(flush_values(x.entries * self.entries))

    def then_backward(self, x: "Transition", dresult: Tensor, dx: Tensor, dself: Tensor | None) -> Tensor:
        """Adds to `dx` and to `dself`, and returns the latter."""
        dx.addcmul_(dresult, self.entries)
        dentries = (dresult * x.entries).sum_to_size(self.entries.shape)
        return dentries if dself is None else dself.add_(dentries)


class Dense(NamedTuple):
    """The methods are those of `Diagonal`. What follows a dense transition is dense."""

    entries: Tensor  # [n,K,K], or [n,C,K] for queries

    def apply(self, node: Node, total: Tensor | None = None) -> Tensor:
        return add_product(total, self.entries, node.written)

    def apply_backward(self, node: Node, dtotal: Tensor) -> Tensor:
        node.dwritten = add_product(node.dwritten, self.entries.mT, dtotal)
        return torch.bmm(dtotal, node.transposed_written)

    def then(self, x: "Transition") -> "Transition":
        return Dense(flush_values(torch.bmm(x.entries, self.entries)))

    def then_backward(self, x: "Transition", dresult: Tensor, dx: Tensor, dself: Tensor | None) -> Tensor:
        dx.baddbmm_(dresult, self.entries.mT)
        return add_product(dself, x.entries.mT, dresult)


Transition = Diagonal | Dense


def flushed(transition: Transition) -> Transition:
    return type(transition)(flush(transition.entries))
