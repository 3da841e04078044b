"""Where the operators call Falchion: on real tensors to compute, on fake ones to describe."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.compiler import is_dynamo_compiling

from falchion.arrays import reader_for
from falchion.devices import host_device_name
from falchion.devices.cuda.context import LEGACY_STREAM
from falchion.fusion.dynamo import untraced
from falchion.ops.arguments import read_arguments
from falchion.ops.definitions import DEFINITIONS
from falchion.ops.dispatch import find_call, join_calls, launch
from falchion.torch.fake import Invocation, fake_results

_read = reader_for(torch.Tensor)


class CallSite:
    """Code that makes one call, which depends only on its constants and its tensors' layouts.

    `describe(*tensors, *constants)` checks them and returns the call, whose arrays are those tensors or views
    of them, in order. So once a layout has been seen, `describe` is skipped and only addresses are read.
    TF32 follows PyTorch's setting for matmuls, or with `like_cudnn` its setting for convolutions.
    """

    def __init__(self, describe: Callable[..., Invocation], like_cudnn: bool = False) -> None:
        self.describe, self.like_cudnn = describe, like_cudnn

    def __call__(self, tensors: Sequence[Any], *constants: Any, scalars: Sequence[Any] = ()) -> list[Any]:
        """The results. A tensor may be None, but not the first. `scalars` go to `describe` by keyword."""
        if is_dynamo_compiling():  # A backward pass may run below a compiled function.
            results: list[Any] = untraced(self.__call__)(tensors, *constants, scalars=scalars)
            return results
        first = tensors[0]
        if type(first) is FakeTensor:
            return self.prepare(None, [], tensors, constants, scalars)
        setting = None if first.is_cuda and first.itemsize != 4 else self.setting(first)
        key, pointers, previous = [self, constants, setting], [], None
        try:
            for x in tensors:
                if x is None:
                    key.append(None)
                    continue
                if x is not previous:
                    (pointer, form, _), previous = _read(x, None), x
                pointers.append(pointer)
                key.append(form)
        except RuntimeError:  # The tensor has no memory, as `prepare` will explain.
            return self.prepare(None, [], tensors, constants, scalars)
        if call := find_call(tuple(key)):
            results, current_stream = [], call.current_stream
            call.queue(
                results, pointers, scalars, current_stream(call.gpu) if current_stream else LEGACY_STREAM
            )
            return results
        return self.prepare(tuple(key), pointers, tensors, constants, scalars)

    def setting(self, first: torch.Tensor) -> Any:
        """What else a call depends on: on a GPU its precision, and elsewhere its device."""
        if not first.is_cuda:
            return os.environ.get("FALCHION_DEVICE")
        return gpu_precision(first, self.like_cudnn)

    def _described(self, tensors: Sequence[Any], constants: Any, scalars: Sequence[Any]) -> Invocation:
        return self.describe(*tensors, *constants, **({"scalars": scalars} if scalars else {}))

    def prepare(
        self, key: Any, pointers: list[int], tensors: Sequence[Any], constants: Any, scalars: Sequence[Any]
    ) -> list[Any]:
        """Makes the call the long way, and keeps it under `key` unless it reads a copy of a tensor."""
        if is_fake(tensors[0]):
            return fake_results(self._described(tensors, constants, scalars))
        if any(map(is_lazy, tensors)):
            key, tensors = None, [x.clone() if is_lazy(x) else x for x in tensors]
        invocation, first = self._described(tensors, constants, scalars), tensors[0]
        defaults = {"device": "cuda", "precision": self.setting(first)}
        keywords = (defaults if first.is_cuda else {"device": device_of(first)}) | invocation.by_name()
        given = read_arguments(DEFINITIONS[invocation.operation].function, (), keywords)
        same = zip(given.pointers, pointers, given.arrays, strict=True)
        is_in_place = key and all(p == q or not x.numel() for p, q, x in same)
        alias = key if is_in_place else None
        results = launch(given.signature, given.functions, given.arrays, *given[2:6], alias)
        return list(results) if isinstance(results, tuple) else [results]


class JointSite(CallSite):
    """Runs sites in turn and chains their results, for one reading of their tensors and one look-up.

    `names` are those of the tensors, then of the constants. Each site gets those that it declares.
    """

    def __init__(self, names: Sequence[str], *sites: CallSite) -> None:
        (self.like_cudnn,) = {site.like_cudnn for site in sites}
        self._parts = [(x, [*map(names.index, inspect.signature(x.describe).parameters)]) for x in sites]

    def prepare(
        self, key: Any, pointers: list[int], tensors: Sequence[Any], constants: Any, scalars: Sequence[Any]
    ) -> list[Any]:
        results, aliases, positions = [], [], []
        present = [at for at, x in enumerate(tensors) if x is not None]
        for site, places in self._parts:
            own = [at for at in places if at < len(tensors)]
            own_constants = tuple(constants[at - len(tensors)] for at in places[len(own) :])
            results += site([tensors[at] for at in own], *own_constants)
            if key:
                _, _, setting, *forms = key
                aliases.append((site, own_constants, setting, *[forms[at] for at in own]))
                positions.append([present.index(at) for at in own if at in present])
        if key:
            join_calls(key, aliases, positions)
        return results


def gpu_precision(x: torch.Tensor, like_cudnn: bool = False) -> str | None:
    return "tf32" if x.dtype is torch.float32 and allows_tf32(like_cudnn) else None


def allows_tf32(like_cudnn: bool) -> bool:
    settings: Any = torch.backends.cudnn if like_cudnn else torch.backends.cuda.matmul
    try:
        return bool((settings.conv if like_cudnn else settings).fp32_precision == "tf32")
    except AttributeError:  # PyTorch 2.8 has only this flag, which later ones may refuse to read.
        return bool(settings.allow_tf32)


def is_fake(x: torch.Tensor) -> bool:
    return type(x) is FakeTensor or x.is_meta


def is_lazy(x: torch.Tensor | None) -> bool:
    """Whether its values are not in memory: a negated view, or the zeros that some gradients are."""
    return x is not None and (x.is_neg() or x._is_zerotensor())


def device_of(x: torch.Tensor) -> str:
    return "cuda" if x.is_cuda else host_device_name()
