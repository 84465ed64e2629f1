from support import under_kills

from headrace.nodes import Batch, Filter, FlatMap, Map, Scan, Shuffle, Source


def test_a_chain_under_kills():
    from support import collect

    flow = (
        Source(lambda: iter(range(30_000)))
        | Map(lambda x: x * 2, workers=2)
        | Filter(lambda x: x % 3, workers=2)
        | FlatMap(lambda x: (x, -x))
        | Scan(lambda total, x: (total + abs(x), total), 0, key=lambda x: x % 7, workers=2)
        | Shuffle(50)
        | Batch(10)
    )
    assert under_kills(flow, at=(5, 500, 2000), seed=1) == collect(flow, seed=1)
