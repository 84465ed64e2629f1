"""Objects that are given in place of a function."""

from support import collect

from headrace.nodes import Compute, Loader, Source


class Doubling(dict):
    """Like a cache, it is false while it is empty."""

    def __call__(self, item):
        return item * 2


def test_a_callable_that_is_false_is_still_called():
    assert collect(Source([1, 2]) | Compute(Doubling()), inline=True) == [2, 4]
    assert list(Loader([1, 2], 2, collate_fn=Doubling())) == [[1, 2, 1, 2]]
