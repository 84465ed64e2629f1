"""Views whose pickle would hold all the memory that they look into, as those of torch and Arrow do."""

import sys
from typing import Any

LIBRARIES = frozenset({"torch", "pyarrow.lib"})
_LEAST_WASTE_BYTES = 1024


def compacted(value: Any) -> Any:
    """A copy that holds only the view's own values, or None unless the value is a view of something much larger."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_nested or type(value) is torch.nn.Parameter:
            return None
        if _is_wasteful(value.nbytes, value.untyped_storage().nbytes()):
            copy = value.detach().clone().requires_grad_(value.requires_grad)
            vars(copy).update(vars(value))
            return copy
    arrow = sys.modules.get("pyarrow")
    if (
        arrow
        and isinstance(value, arrow.Array)
        and _is_wasteful(_own_bytes(value), value.get_total_buffer_size())
    ):
        return _copy_of(arrow, value)
    return None


def _is_wasteful(own_bytes: int, held_bytes: int) -> bool:
    return held_bytes > own_bytes * 1.25 + _LEAST_WASTE_BYTES


def _own_bytes(array: Any) -> int:
    """An array of the view types counts all its buffers as its own, or cannot count them."""
    return 0 if "_view" in str(array.type) else int(array.nbytes)


def _copy_of(arrow: Any, array: Any) -> Any:
    plain = {arrow.string_view(): arrow.large_string(), arrow.binary_view(): arrow.large_binary()}.get(
        array.type
    )
    return (
        arrow.concat_arrays([array])
        if plain is None
        else arrow.concat_arrays([array.cast(plain)]).cast(array.type)
    )
