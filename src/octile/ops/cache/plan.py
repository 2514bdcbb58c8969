"""From a call of a cache's `write`, or of `rotate`, to its back end and its launch."""

from collections.abc import Iterable
from functools import partial

import torch

from octile.kernels.cache.arguments import LatentWriteArgs, RotateArgs, Rotation, WriteArgs
from octile.ops.cache import reference
from octile.ops.cache.call import (
    LatentWriteCall,
    RotateCall,
    WriteCall,
    checked_latent_write,
    checked_rotate,
    checked_write,
)
from octile.ops.core.backends import Choice, check_format, checks_values, choose_memory_bound
from octile.ops.core.indices import check_indices
from octile.ops.core.operation import Prepared
from octile.runtime.gpu import Gpu
from octile.runtime.kernel import Launch


def prepare_write(call: WriteCall) -> Prepared:
    return Prepared((), partial(_write, checked_write(call), call.backend))


def prepare_latent_write(call: LatentWriteCall) -> Prepared:
    return Prepared((), partial(_write_latent, checked_latent_write(call), call.backend))


def prepare_rotate(call: RotateCall) -> Prepared:
    args = checked_rotate(call)
    return Prepared((args.out,), partial(_rotate, args, call.backend))


def _write(args: WriteArgs, backend: str | None) -> None:
    device = args.slots.device
    check_format("cache.k", args.k.pages.dtype, device, backend)
    check_format("cache.v", args.v.pages.dtype, device, backend)
    choice = _choose_for_write(args, (*args.k, *args.v), backend)

    def launches(gpu: Gpu) -> list[Launch]:
        from octile.kernels.cache import dispatch

        return [dispatch.prepare_write(args, gpu)]

    if args.slots.numel():
        choice.run("write", args.k.x.dtype, partial(reference.write, args), launches)


def _write_latent(args: LatentWriteArgs, backend: str | None) -> None:
    check_format("cache.kv", args.cache.kv.dtype, args.slots.device, backend)
    choice = _choose_for_write(args, (args.x, args.cache.kv, args.cache.scale), backend)

    def launches(gpu: Gpu) -> list[Launch]:
        from octile.kernels.cache import dispatch

        return [dispatch.prepare_latent_write(args, gpu)]

    if args.slots.numel():
        choice.run("write_latent", args.x.dtype, partial(reference.write_latent, args), launches)


def _choose_for_write(args: WriteArgs | LatentWriteArgs, operands: Iterable[object], backend: str | None) -> Choice:
    """Check the slots and positions where they can be read, and choose the back end."""
    device = args.slots.device
    if checks_values(device):
        why = f"the cache has {args.capacity} slots, and -1 skips a token"
        check_indices("slots", args.slots, range(-1, args.capacity), why)
        _check_positions(args.rotation)
    tensors = [x for x in (*operands, args.q, *(args.rotation or ())) if isinstance(x, torch.Tensor)]
    return choose_memory_bound(backend, device, tensors)


def _rotate(args: RotateArgs, backend: str | None) -> None:
    x, rotation = args.x, args.rotation
    if rotation.positions is not None and checks_values(x.device):
        _check_positions(rotation)
    choice = choose_memory_bound(backend, x.device, (x, rotation.cos, rotation.sin, args.norm_weight))

    def launches(gpu: Gpu) -> list[Launch]:
        from octile.kernels.cache import dispatch

        return [dispatch.prepare_rotate(args, gpu)]

    if x.numel():
        choice.run("rotate", x.dtype, partial(reference.rotate, args), launches)


def _check_positions(rotation: Rotation | None) -> None:
    """This waits for the device."""
    if rotation is not None and rotation.positions is not None:
        rows = len(rotation.cos)
        check_indices("rotary.positions", rotation.positions, range(rows), f"rotary.cos has {rows} rows")
