"""Lets the run's own code work on torch's meta device, where tensors have shapes and no data, and counts its bytes."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from rl_dlm.training.dry_run.host import Operations

aten = torch.ops.aten


@cache
def _allocates(func: Any) -> bool:
    """Whether an operator returns new tensors, and not views of its arguments or the arguments themselves."""
    return func is not aten._unsafe_view.default and not any(each.alias_info for each in func._schema.returns)


def _layout(value: Any) -> Any:
    """Returns, in a hashable form, all that decides the shape and dtype of a result."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_layout, value)) if isinstance(value, tuple | list) else (type(value), value)


class LiveBytes(Operations):
    """Counts the bytes of the meta tensors that are made while it is active, for as long as each lives.

    Reading a meta tensor on the host gives zeros, or the values of the host tensor that was loaded into it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._layouts: dict[Any, Any] = {}
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._values: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = weakref.WeakKeyDictionary()

    def peak_of(self, work: Callable[[], object]) -> int:
        """Runs `work`, and returns the most bytes that were live meanwhile."""
        self.peak = self.now
        work()
        return self.peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if _allocates(func):
            for tensor in result if isinstance(result, tuple | list) else (result,):
                if isinstance(tensor, Tensor) and tensor.is_meta:
                    self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._counted:
            self._counted.add(storage)
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())

    def _change(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        if not (isinstance(first, Tensor) and first.is_meta):
            return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            return torch.zeros((), dtype=first.dtype).item()
        if func is aten._grouped_mm.default:  # torch's rule for its shape takes bfloat16 alone
            return func(*(_like(each, torch.bfloat16) for each in args[:2]), *args[2:], **kwargs).to(first.dtype)
        if func is aten.silu_backward.default:  # by torch's formula, which errs high where it is one kernel, as on CUDA
            with self:
                return func.decompose(*args)
        if func is aten.copy_.default and args[1].is_cpu:
            self._values[first.untyped_storage()] = args[1]
        if func is aten._to_copy.default:
            return self._copy(first, kwargs)
        return self._remembered(func, args, kwargs) if _allocates(func) else func(*args, **kwargs)

    def _remembered(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Works out a result's layout once for all layers, since torch's rules for that run in Python."""
        call = func, _layout(args), _layout(list(kwargs.items()))
        if layout := self._layouts.get(call):
            return torch.empty_strided(*layout[:2], dtype=layout[2], device="meta")
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            self._layouts[call] = _layout(result)
        return result

    def _copy(self, source: Tensor, options: dict[str, Any]) -> Tensor:
        values, dtype = self._values.get(source.untyped_storage()), options.get("dtype") or source.dtype
        values = values.to(dtype) if values is not None and values.shape == source.shape else None
        if options.get("device") == torch.device("cpu"):
            return torch.zeros(source.shape, dtype=dtype) if values is None else values
        copy = aten._to_copy(source, **options)
        if values is not None:
            self._values[copy.untyped_storage()] = values
        return copy


def _like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=tensor.device)


class _FusedAttention(torch.autograd.Function):
    """Allocates what a GPU's fused attention does. On the meta device torch would keep the whole score matrix.

    `zeros_like` stands for the kernel, and counts as its one operation.
    """

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        output, log_sums = torch.zeros_like(query), query.new_empty(query.shape[:-1], dtype=torch.float32)
        context.save_for_backward(query, key, value, mask, output, log_sums)
        return output

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = context.saved_tensors[:3]
        return torch.zeros_like(query), torch.empty_like(key), torch.empty_like(value), None


class _FusedNorm(torch.autograd.Function):
    """Allocates what a GPU's RMS norm does. On the meta device torch would keep float32 copies."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor | None) -> Tensor:
        input = input.contiguous()
        context.save_for_backward(input, weight, input.new_empty(input.shape[:-1], dtype=torch.float32))
        return torch.zeros_like(input)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(context.saved_tensors, context.needs_input_grad, strict=False)
        return tuple(torch.zeros_like(tensor) if needed else None for tensor, needed in pairs)


def _for_meta(answer: Callable[[], Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *device: answer() if device == ("meta",) else otherwise(*device)


class GpuKernels(TorchFunctionMode):
    """Supplies what the meta device lacks: fused attention and norms, and autocast to `dtype` if one is given."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.dtype = dtype
        self._weights: dict[Tensor, Tensor] | None = None

    @contextmanager
    def supplied(self) -> Iterator[None]:
        """Switches this mode on. It also stands in for torch's autocast functions, which refuse the meta device."""
        enabled = _for_meta(lambda: self.dtype is not None, torch.is_autocast_enabled)
        own = _for_meta(lambda: self.dtype, torch.get_autocast_dtype)
        autocast: Any = {"autocast": self._autocast, "is_autocast_enabled": enabled, "get_autocast_dtype": own}
        # In inference mode `LiveBytes` would meet composite operators, which do not say whether they allocate.
        with self, patch.multiple(torch, inference_mode=lambda *_: torch.no_grad(), **autocast):
            yield

    @contextmanager
    def _autocast(self, device_type: str, dtype: torch.dtype | None = None, enabled: bool = True) -> Iterator[None]:
        before, self.dtype = self.dtype, (dtype or self.dtype) if enabled else None
        try:
            yield
        finally:
            self.dtype = before

    @contextmanager
    def keeping_weights(self) -> Iterator[None]:
        """Keeps the cast copy of each trained weight until the context ends, as `torch.autocast` does."""
        self._weights = {}
        try:
            yield
        finally:
            self._weights = None

    def _cast(self, tensor: Any) -> Any:
        if not (self.dtype and isinstance(tensor, Tensor) and tensor.is_floating_point()):
            return tensor
        if self._weights is None or not (tensor.is_leaf and tensor.requires_grad):
            return tensor.to(self.dtype)
        if tensor not in self._weights:
            self._weights[tensor] = tensor.to(self.dtype)
        return self._weights[tensor]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention:
            return _FusedAttention.apply(*map(self._cast, args[:3]), args[3] if args[3:] else kwargs.get("attn_mask"))
        if func is torch.rms_norm:
            return _FusedNorm.apply(args[0], args[2])
        return func(*(map(self._cast, args) if func in (linear, torch.mm, torch.addmm) else args), **kwargs)
