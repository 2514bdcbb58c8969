"""Moving tensors between ranks. Several travel as one parcel of bytes, so a transfer pays its latency once."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

Group = dist.ProcessGroup | None
Tensors = Sequence[torch.Tensor]

_ALIGNMENT = 16  # bytes; Hopper's kernels ask this of a tensor's address
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # PyTorch renamed it after 2.11


def place_in(group: Group) -> tuple[int, int]:
    """This process's rank in the group, and the group's size."""
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError(f"group does not include this process, which is rank {dist.get_rank()} of the world")
    return rank, dist.get_world_size(group)


def wire_device(device: torch.device, group: Group) -> torch.device:
    """Where a parcel must lie to be sent. Gloo sends from the host's memory alone."""
    return torch.device("cpu") if f"{device.type}:gloo" in dist.get_backend_config(group) else device


def gather(tensors: Tensors, group: Group) -> list[Tensors]:
    """Every rank's tensors, in the order of the ranks. They have the same shapes everywhere."""
    rank, size = place_in(group)
    device = tensors[0].device
    parcel = _pack(tensors).to(wire_device(device, group))
    if len(parcel) == 0:
        return [tensors] * size
    parcels = parcel.new_empty(size, len(parcel))
    _all_gather(parcels.view(-1), parcel, group)
    return [tensors if source == rank else _unpack(x, tensors) for source, x in enumerate(parcels.to(device))]


def circulate(
    own: Tensors, offered: Tensors, like: Callable[[int], Tensors], group: Group
) -> Iterator[tuple[int, Tensors]]:
    """Yield this rank with `own`, and then each earlier rank round the ring with what it `offered`.

    The next parcel is on its way while the caller works on the last. `like(rank)` gives the shapes and dtypes in it.
    """
    rank, size = place_in(group)
    device = own[0].device
    source, tensors = rank, own
    if size > 1:
        held = _pack(offered).to(wire_device(device, group))
    for step in range(1, size):
        expected = like((rank - step) % size)
        arriving = held.new_empty(sum(map(_padded_bytes, expected)))
        transfers = _start_passing(held, arriving, group)
        yield source, tensors
        for transfer in transfers:
            transfer.wait()
        source, tensors, held = (rank - step) % size, _unpack(arriving.to(device), expected), arriving
    yield source, tensors


def _start_passing(leaving: torch.Tensor, arriving: torch.Tensor, group: Group) -> list[dist.Work]:
    """Both ends know a parcel's size, so both skip an empty one."""
    rank, size = place_in(group)
    moves = (dist.isend, leaving, rank + 1), (dist.irecv, arriving, rank - 1)
    operations = [dist.P2POp(move, x, group=group, group_peer=peer % size) for move, x, peer in moves if len(x)]
    return dist.batch_isend_irecv(operations) if operations else []


def _padded_bytes(tensor: torch.Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _pack(tensors: Tensors) -> torch.Tensor:
    parcel = tensors[0].new_empty(sum(map(_padded_bytes, tensors)), dtype=torch.uint8)
    for view, tensor in zip(_unpack(parcel, tensors), tensors, strict=True):
        view.copy_(tensor.detach())
    return parcel


def _unpack(parcel: torch.Tensor, like: Tensors) -> Tensors:
    pieces = parcel.split([_padded_bytes(tensor) for tensor in like])
    return [piece[: x.nbytes].view(x.dtype).view(x.shape) for piece, x in zip(pieces, like, strict=True)]
