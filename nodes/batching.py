"""Kinds that group items, and take groups apart."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack

from headrace.engine import (
    CARRIER,
    Context,
    GraphError,
    InputPolicy,
    Many,
    MessageType,
    Node,
    NodeOptions,
    Pick,
    check_count,
    empty,
    refuse_state,
)

from . import collate as collating
from .columns import Columns, Rows, in_bulk


class Patience(InputPolicy):
    """Counts items in groups, and ends one that stays incomplete for too long. `state` is the size of the last."""

    is_racing = True
    _group = _overdue = 0
    _timing = False

    def __init__(self, size: int, patience_s: float) -> None:
        self._size, self._patience_s = size, patience_s

    def awaits_alarm(self) -> bool:
        return self._timing and self._overdue != self._group

    def pick(self, most: int) -> Pick | None:
        pick = None
        if self.node.edges[0].ready:
            pick = self.pick_from(0, most)
            completed, self.state = divmod(self.state + pick.size, self._size)
            self._timing &= not completed
        elif self._timing and self._overdue == self._group:
            pick, self.state, self._timing = Pick(1, event=(int(MessageType.TIME_IS_UP), CARRIER)), 0, False
        if self.state and not self._timing:
            self._timing, self._group = True, self._group + 1
            self.node.set_alarm(self._patience_s, functools.partial(self._ring, self._group))
        return pick

    def _ring(self, group: int) -> None:
        self._overdue = max(self._overdue, group)


class Batch(Node[Any, Any]):
    """Lists of `n` items. `collate=True` stacks them into arrays; a function is called on each list.

    With `max_wait`, a batch goes out short when its first item has waited so many seconds.
    """

    def __init__(
        self,
        n: int,
        collate: bool | Callable[[list[Any]], Any] = False,
        drop_last: bool = False,
        max_wait: float | None = None,
        **options: Unpack[NodeOptions],
    ) -> None:
        options.setdefault("borrow", collate is True)  # stacking is then the only copy
        super().__init__(**options)
        self.keeps_items = collate is not True
        self._n = check_count("Batch", "n", n)
        self._collate = collate if callable(collate) else collating.collate if collate else list
        self._drop_last = drop_last
        self._items: list[Any] = []
        self.draws_random, self.deterministic = callable(collate), not callable(collate)
        refuse_state("Batch", collate)
        if max_wait is None:
            self.state_period = self._n
        else:
            if not max_wait > 0:
                raise GraphError(f"Batch: max_wait must be a positive number of seconds, not {max_wait!r}")
            self.input_policy = Patience(self._n, max_wait)

    @property
    def make_batch(self) -> Callable[[Iterator[Any]], Any] | None:  # type: ignore[override]
        """The user's own function runs in one process only."""
        if type(self) is not Batch or self.input_policy is not None or self.draws_random:
            return None
        return list if self._collate is list else functools.partial(collating.collate_as_they_come, self._n)

    def open(self, ctx: Context) -> None:
        self._ctx = ctx

    def settings(self) -> Mapping[str, object]:
        return {
            "n": self._n,
            "max_wait": self.input_policy is not None,
            "drop_last": self._drop_last,
            "collate": self._collate is not list,
        }

    def process(self, item: Any) -> Iterable[Any]:
        return self.process_frame((item,))

    def process_frame(self, items: Sequence[Any]) -> Iterator[Any]:
        if self.input_policy is not None and self._ctx.event.type is MessageType.TIME_IS_UP:
            waiting, self._items = self._items, []
            yield self._collate(waiting)
            return
        self._items += items
        if len(self._items) >= self._n:
            waiting, whole = self._items, len(self._items) // self._n * self._n
            self._items = waiting[whole:]
            for start in range(0, whole, self._n):
                yield self._collate(waiting[start : start + self._n])

    def finish(self) -> Iterator[Any]:
        if self._items and not self._drop_last:
            yield self._collate(self._items)

    def snapshot(self) -> list[Any]:
        return self._items

    def restore(self, state: list[Any]) -> None:
        self._items = state


class Unbatch(Node[Any, Any]):
    """The items of each list or array, or the rows of `Columns` or of a collated batch."""

    stateless = True
    draws_random = False
    deterministic = True

    def process(self, item: Any) -> Iterable[Any]:
        if isinstance(item, Columns) and all(map(in_bulk, item.values())):
            return (Many(Rows(list(item), list(item.values()))),)
        return (Many(item),) if in_bulk(item) else iter(collating.uncollate(item))


class RowBuffer(Node[Mapping[str, Any], Columns]):
    """A base for kinds that gather rows of `Columns` until they have `n`."""

    keeps_items = True
    draws_random = False
    deterministic = True

    def __init__(self, n: int, **options: Unpack[NodeOptions]) -> None:
        super().__init__(**options)
        self.n = check_count(type(self).__name__, "n", n)
        self._parts: list[Columns] = []
        self.row_count = 0

    def settings(self) -> Mapping[str, object]:
        return {"n": self.n}

    def put(self, item: Mapping[str, Any]) -> None:
        if not isinstance(item, Mapping):
            raise TypeError(f"{type(self).__name__} takes Columns, not {type(item).__name__}")
        columns = item if isinstance(item, Columns) else Columns(item)
        if columns.num_rows:
            self._parts.append(columns)
            self.row_count += columns.num_rows

    def take_all(self) -> Columns:
        parts, self._parts, self.row_count = self._parts, [], 0
        return parts[0] if len(parts) == 1 else Columns.concatenate(parts)

    def snapshot(self) -> Any:
        return self._parts

    def restore(self, state: Any) -> None:
        self._parts, self.row_count = state, sum(part.num_rows for part in state)


class Rebatch(RowBuffer):
    """Cuts a stream of `Columns` anew, into `n` rows each."""

    def __init__(self, n: int, drop_last: bool = False, **options: Unpack[NodeOptions]) -> None:
        super().__init__(n, **options)
        self._drop_last = drop_last

    def settings(self) -> Mapping[str, object]:
        return {**super().settings(), "drop_last": self._drop_last}

    def process(self, item: Mapping[str, Any]) -> Iterator[Columns]:
        self.put(item)
        while self.row_count >= self.n:
            last, surplus = self._parts.pop(), self.row_count - self.n
            parts = [*self._parts, last.take(slice(last.num_rows - surplus))]
            self._parts, self.row_count = [last.take(slice(-surplus, None))] if surplus else [], surplus
            yield Columns.concatenate(parts, empty) if len(parts) > 1 else parts[0]

    def finish(self) -> Iterator[Columns]:
        if self.row_count and not self._drop_last:
            yield self.take_all()
