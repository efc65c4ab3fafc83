"""A second device, simulated on the CPU, that is as strict as a GPU and counts what would cost one time.

Setting it up changes torch for good, so it needs a process of its own. Its tensors wrap CPU tensors.
"""

import traceback
from collections import Counter
from contextlib import contextmanager

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "simulated"
aten = torch.ops.aten
# "operations" launch a kernel; "waits" read a result back; "transfers" go to the device, and "blocking" are
# those of them that are synchronous or from memory that is not pinned.
counts, sites = Counter(), None
COPIES = (aten._to_copy.default, aten.copy_.default)
INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
WAITING = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal)
FREE = (
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten._unsafe_view,
)


class Simulated(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=f"{NAME}:0",
        )
        tensor.on_host = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def tolist(self):
        return self.cpu().tolist()

    def __tensor_flatten__(self):  # with which `Module.to` swaps a parameter whole
        return ["on_host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Simulated(inner["on_host"])

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return _run(operation, arguments, options or {})


def _count(kind, operation):
    counts[kind] += 1
    if sites is not None:
        frames = [f for f in traceback.extract_stack() if "/bundlerec/" in f.filename]
        sites[
            kind,
            f"{frames[-1].filename.rpartition('/')[2]}:{frames[-1].name}" if frames else "backward",
            str(operation),
        ] += 1


def _count_transfer(operation, source, non_blocking=False):
    _count("transfers", operation)
    if not (non_blocking and getattr(source, "pinned", False)):
        _count("blocking", operation)


def _run(operation, arguments, options):
    tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
    on_host = [tensor for tensor in tensors if not isinstance(tensor, Simulated)]
    target = options.get("device") or (arguments[0].device if operation is COPIES[1] else None)
    leaving = target is not None and torch.device(target).type == "cpu"
    if operation in COPIES and leaving:
        _count("waits", operation)
    elif operation in COPIES and on_host:
        _count_transfer(operation, on_host[0], options.get("non_blocking") or arguments[2:] == (True,))
    else:
        # As on a GPU, a lone number and the indices into a device's tensor may be on the host.
        for tensor in (tensor for tensor in on_host if tensor.dim()):
            if operation not in INDEXING or not any(tensor is index for index in arguments[1]):
                raise RuntimeError(f"{operation} got tensors on two devices, cpu and {NAME}")
            _count_transfer(operation, tensor)
        if operation in INDEXING and not isinstance(arguments[0], Simulated):
            raise RuntimeError(f"{operation} indexes a tensor on the cpu with one on {NAME}")
        by_mask = operation in INDEXING and any(i is not None and i.dtype == torch.bool for i in arguments[1])
        if by_mask or operation.overloadpacket in WAITING:
            _count("waits", operation)
        if not (operation.is_view or operation.overloadpacket in FREE):
            _count("operations", operation)

    plain, settings = tree_map(lambda x: x.on_host if isinstance(x, Simulated) else x, (arguments, options))
    result = operation(*plain, **settings | ({"device": "cpu"} if "device" in options else {}))
    if leaving:
        return result
    result = tree_map(lambda x: Simulated(x) if isinstance(x, torch.Tensor) else x, result)
    return result if result is None else return_and_correct_aliasing(operation, arguments, options, result)


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if (device := (options or {}).get("device")) and torch.device(device).type == NAME:
            return _run(operation, arguments, options)
        return operation(*arguments, **options or {})


class _Constructors(TorchFunctionMode):
    """`torch.tensor` and its like go round the dispatcher, and a CPU has no pinned memory."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function is torch.Tensor.pin_memory:
            (pinned := arguments[0].clone()).pinned = True
            return pinned
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            index = tuple(torch.tensor(i) if isinstance(i, list | np.ndarray) else i for i in index)
            value = [
                torch.tensor(v, dtype=arguments[0].dtype) if isinstance(v, int | float) else v
                for v in arguments[2:]
            ]
            return function(arguments[0], index, *value)
        if function in (torch.tensor, torch.as_tensor) and options.get("device"):
            return function(*arguments, **options | {"device": None}).to(options["device"])
        return function(*arguments, **options)


@contextmanager
def simulated_device():
    """Yields the device, which `device=auto` then takes. `device=cpu` still gives the CPU."""
    from bundlerec.parallel import devices

    if not hasattr(torch, NAME):
        _setup_privateuseone_for_python_backend(NAME)
    device, usual = torch.device(NAME, 0), devices.accelerator
    devices.accelerator = lambda *_: device
    try:
        with _Factories(), _Constructors(), torch.autograd.set_multithreading_enabled(False):
            yield device
    finally:
        devices.accelerator = usual
