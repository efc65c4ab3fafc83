"""Any object as one buffer of all its arrays, which moves at once: to a GPU, or to the ranks of a node."""

import io
import pickle
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from bundlerec.parallel.world import World

T = TypeVar("T")
ALIGNMENT = 64


class Slot(NamedTuple):
    """Where an array lies in the buffer, in bytes."""

    start: int
    stop: int
    dtype: Any
    shape: tuple[int, ...]


class _Packer(pickle.Pickler):
    """It takes the arrays out of what it pickles.

    The objects in `kept` are replaced by their indices there.
    """

    def __init__(self, value: Any, kept: Sequence[Any] = ()) -> None:
        super().__init__(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.size, self._known = 0, {id(part): index for index, part in enumerate(kept)}
        self._arrays: dict[int, tuple[Any, Slot]] = {}
        self.dump(value)
        self.skeleton = stream.getvalue()

    def persistent_id(self, value: Any) -> Any:
        if id(value) in self._known:
            return self._known[id(value)]
        if type(value) is not Tensor and not (type(value) is np.ndarray and value.dtype.kind in "biuf"):
            return None
        if id(value) not in self._arrays:
            slot = Slot(self.size, self.size + value.nbytes, value.dtype, tuple(value.shape))
            self._arrays[id(value)], self.size = (value, slot), slot.stop + -slot.stop % ALIGNMENT
        return self._arrays[id(value)][1]

    def fill(self, buffer: np.ndarray) -> None:
        for array, slot in self._arrays.values():
            values = array.detach().numpy() if isinstance(array, Tensor) else array
            buffer[slot.start : slot.stop].view(values.dtype).reshape(slot.shape)[...] = values


def _unpacked(skeleton: bytes, buffer: Tensor | np.ndarray, kept: Sequence[Any] = ()) -> Any:
    """The skeleton comes from this job's own processes, and never from a file."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, slot: Any) -> Any:
            if isinstance(slot, int):
                return kept[slot]
            part: Any = buffer[slot.start : slot.stop]
            if isinstance(part, np.ndarray) and isinstance(slot.dtype, torch.dtype):
                # A tensor of its own: views of one would all count as changed when any is.
                part = torch.from_numpy(part) if len(part) else torch.empty(0, dtype=torch.uint8)
            return part.view(slot.dtype).reshape(slot.shape)

    return Unpacker(io.BytesIO(skeleton)).load()


class Packed(NamedTuple):
    skeleton: bytes
    buffer: Tensor  # bytes

    @classmethod
    def of(cls, value: Any) -> "Packed":
        packer = _Packer(value)
        packer.fill((buffer := torch.empty(packer.size, dtype=torch.uint8)).numpy())
        return cls(packer.skeleton, buffer)

    def on(self, device: torch.device) -> Any:
        """The value, with its tensors on the device.

        That takes one copy, for which the host does not wait.
        """
        if device.type == "cpu":
            return _unpacked(self.skeleton, self.buffer.numpy())
        buffer = self.buffer if device.type == "meta" else self.buffer.pin_memory()
        return _unpacked(self.skeleton, buffer.to(device, non_blocking=True))


def once_per_node(
    world: World, build: Callable[[], T], worth_sharing: Callable[[T], bool], kept: Sequence[Any]
) -> T:
    """Collective. A node's first rank builds, and all its ranks map one copy of the result's arrays.

    `kept` are objects that every rank has already, in the same order. A rank that cannot share builds its
    own.
    """
    if not any(world.gather(world.local_rank)):
        return build()
    with ExitStack() as files:
        value, offer = None, None
        with world.together():
            if world.local_rank == 0 and worth_sharing(value := build()):
                with suppress(pickle.PicklingError, AttributeError, TypeError, OSError):
                    packer, file = _Packer(value, kept), files.enter_context(tempfile.NamedTemporaryFile())
                    packer.fill(content := np.empty(packer.size + 1, np.uint8))
                    content.tofile(file.name)
                    offer = packer.skeleton, file.name
                    del packer, content
        offer = world.gather(offer)[world.rank - world.local_rank]
        with world.together():  # the file is deleted once all have mapped it
            if offer:
                with suppress(FileNotFoundError):
                    value = _unpacked(offer[0], np.asarray(np.memmap(offer[1], np.uint8, "c")), kept)
    return build() if value is None else value
