"""How a worker stacks tensors. torch would use a new file in /dev/shm for each batch, which is slow and of no use."""

import contextlib
import importlib
import sys
from typing import Any

from headrace.engine import empty


class _Stacked:
    """Arrives as a tensor. Its array lies in edge memory, so it is not copied on the way."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return _tensor, (self._array,)


def _tensor(array: Any) -> Any:
    return importlib.import_module("torch").from_numpy(array)


class Stacker:
    """Stands in for torch's `collate_tensor_fn`."""

    def __init__(self) -> None:
        self.uses_edge_memory = False
        self._made: dict[int, tuple[Any, Any]] = {}
        """By its id, each tensor of the batch in hand that lies in edge memory, and its array."""

    def __call__(self, batch: Any, **options: Any) -> Any:
        torch, utils = sys.modules["torch"], sys.modules["torch.utils.data._utils"]
        first = batch[0]
        is_plain = all(
            type(t) is torch.Tensor and t.dtype is first.dtype and not t.requires_grad for t in batch
        )
        if self.uses_edge_memory and is_plain:
            with contextlib.suppress(
                TypeError, RuntimeError
            ):  # numpy has no such array, or the shapes differ
                array = empty((len(batch), *first.shape), first.numpy().dtype)
                stacked = torch.stack(batch, out=torch.from_numpy(array))
                self._made[id(stacked)] = stacked, array
                return stacked
        info, utils.worker._worker_info = utils.worker._worker_info, None
        try:
            return utils.collate.collate_tensor_fn(batch, **options)
        finally:
            utils.worker._worker_info = info

    def for_the_edge(self, batch: Any) -> Any:
        """Return the batch with a stand-in for each tensor that lies in edge memory."""
        made, self._made = self._made, {}
        return _swapped(batch, made) if made else batch


def _swapped(value: Any, made: dict[int, tuple[Any, Any]]) -> Any:
    if type(value) is dict:
        return {key: _swapped(part, made) for key, part in value.items()}
    if type(value) is list:
        return [_swapped(part, made) for part in value]
    return _Stacked(made[id(value)][1]) if id(value) in made else value
