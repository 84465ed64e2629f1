"""Reading all `FixedLen` features of one shape and type at once, so that many cost no more calls than one."""

import math
from collections.abc import Mapping

import numpy as np

from .cells import BadRecord, Cells, Names
from .specs import FixedLen
from .wire import ABSENT, NO_KIND, Array


class FixedGroup:
    """`names` must number these features one after another."""

    def __init__(self, forms: Mapping[str, FixedLen], names: Names, kindless_is_missing: bool) -> None:
        self.names = list(forms)
        first = forms[self.names[0]]
        assert isinstance(first.shape, tuple)
        self._shape, self._dtype, self._size = first.shape, first.dtype, math.prod(first.shape)
        self._numbers = slice(names.numbers[self.names[0]], names.numbers[self.names[-1]] + 1)
        self._also_missing = NO_KIND if kindless_is_missing else ABSENT
        self._optional = np.array([[form.default is not None] for form in forms.values()])
        self._defaults = np.zeros(
            (len(forms), 1, self._size), object if self._dtype == "bytes" else self._dtype
        )
        for row, form in zip(self._defaults, forms.values(), strict=True):
            if form.default is not None:
                row[0] = np.array(form.default, row.dtype).ravel()

    def read(self, cells: Cells) -> Array:
        """An array indexed by feature, record, and then the shape."""
        values, counts = cells.block(self._numbers, self._dtype, self._size)
        if np.count_nonzero(counts != self._size):
            values = self._with_defaults(values, counts.reshape(len(self.names), -1))
        return values.reshape(len(self.names), cells.num_records, *self._shape)

    def _with_defaults(self, values: Array, counts: Array) -> Array:
        present, missing = counts == self._size, (counts == ABSENT) | (counts == self._also_missing)
        sound = present | missing & self._optional
        if not sound.all():
            record, feature = np.argwhere(~sound.T)[0].tolist()
            count = max(counts[feature, record], 0)
            what = f"has {count} values, but the shape {self._shape} takes {self._size}"
            what = "is missing, and has no default" if missing[feature, record] else what
            raise BadRecord(record, f"feature {self.names[feature]!r} {what}")
        filled = self._defaults.repeat(counts.shape[1], 1)
        filled[present] = values.reshape(np.count_nonzero(present), self._size)
        return filled
