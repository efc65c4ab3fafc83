"""Naming the tensors that a model exports, and building its modules from them again."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from torch import Tensor, nn

from bundlerec.randomness import torch_seeded

Module = TypeVar("Module", bound=nn.Module)


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The same tensors, each named `prefix.name`."""
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def inside(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors named `prefix.name`, by their plain names."""
    return {
        name.removeprefix(f"{prefix}."): t for name, t in tensors.items() if name.startswith(f"{prefix}.")
    }


def restored(build: Callable[[], Module], tensors: Mapping[str, Tensor], prefix: str) -> Module:
    """A module for serving, with the weights that were exported `under(prefix)`, on their device."""
    weights = inside(prefix, tensors)
    with torch_seeded(0):
        module = build()
    module.to(next(iter(weights.values())).device).load_state_dict(weights)
    return module.requires_grad_(False)
