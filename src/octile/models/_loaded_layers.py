"""The modules that `load` puts into a transformers model. Their state is a checkpoint's tensors, in its own format."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from octile import Gated
from octile.checkpoints.experts import read_experts
from octile.checkpoints.reader import Matrix, Weights, stored_tensors
from octile.checkpoints.sites import ExpertsSite, Site
from octile.models._projection import Mixture, Projection, in_floats
from octile.operands.devices import moved


class _LoadedLayer(nn.Module):
    """The weights are no parameters, because kernels want them in another order than files, and in one dtype only.

    Pickles name the subclasses and their attributes.
    """

    def __init__(self, weights: Weights, stem: str) -> None:
        super().__init__()
        self._stem, self._quantization, self._dtype = stem, weights.quantization, weights.dtype
        self._hold(self._read(weights))

    def _read(self, weights: Weights) -> list[Matrix]:
        raise NotImplementedError

    def _hold(self, matrices: list[Matrix]) -> None:
        self._matrices = matrices

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        sample = fn(torch.empty(0, dtype=self._dtype, device=self._matrices[0].weight.device))
        self._dtype = sample.dtype
        self._hold([_moved(matrix, sample.device) for matrix in self._matrices])
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for matrix in self._matrices:
            for name, tensor in stored_tensors(matrix).items():
                destination[prefix + name.removeprefix(f"{self._stem}.")] = tensor

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        *_, missing, _, errors = others
        own = {f"{self._stem}.{x.removeprefix(prefix)}": state[x].clone() for x in state if x.startswith(prefix)}
        if not own:
            missing.append(f"{prefix}*")
            return
        try:
            matrices = self._read(Weights(own, self._matrices[0].weight.device, self._dtype, self._quantization))
            if any(matrix.store is None for matrix in matrices):
                raise ValueError(f"{self._stem} is quantized, but the state has floats for it")
        except ValueError as error:
            errors.append(str(error))
        else:
            self._hold(matrices)

    def extra_repr(self) -> str:
        weights = (matrix.weight for matrix in self._matrices)
        return ", ".join(f"{getattr(each, 'format', None) or each.dtype} {list(each.shape)}" for each in weights)  # type: ignore[union-attr]


def _moved(matrix: Matrix, device: torch.device) -> Matrix:
    tensors = {name: getattr(matrix, name) for name in ("weight", "bias", "input_order")}
    inputs = None if matrix.inputs is None else moved(matrix.inputs, device)
    return matrix._replace(**{name: x.to(device) for name, x in tensors.items() if x is not None}, inputs=inputs)


class LoadedLinear(_LoadedLayer):
    """A quantized `torch.nn.Linear`.

    Args:
        shows_floats: For a layer whose parent reads its `weight`, which is then dequantized at each reading.
    """

    def __init__(self, weights: Weights, site: Site, shows_floats: bool) -> None:
        self._site, self._shows_floats = site, shows_floats
        super().__init__(weights, site.names[0])
        self.in_features, self.out_features = site.inputs, site.outputs[0]

    def _read(self, weights: Weights) -> list[Matrix]:
        return [weights.matrix(self._site)]

    def _hold(self, matrices: list[Matrix]) -> None:
        self._matrices, self._projection = matrices, Projection.of(matrices[0], self._dtype)

    @property
    def weight(self) -> Any:
        return in_floats(self._projection).T if self._shows_floats else self._matrices[0].weight

    @property
    def bias(self) -> torch.Tensor | None:
        return None if self._projection.bias is None else self._projection.bias.to(self._dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self._projection(x.reshape(-1, x.shape[-1]), out_dtype=x.dtype)
        return y.view(*x.shape[:-1], self.out_features)


class LoadedExperts(_LoadedLayer):
    """A quantized module of transformers' experts interface."""

    def __init__(self, weights: Weights, site: ExpertsSite, activation: Gated) -> None:
        self._site, self._activation = site, activation
        super().__init__(weights, site.name)
        self.num_experts = site.experts

    def _read(self, weights: Weights) -> list[Matrix]:
        return list(read_experts(weights, self._site))

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        gate_up, down = self._matrices
        return Mixture(gate_up, down, self._activation)(hidden_states, top_k_index, top_k_weights, hidden_states.dtype)
