"""The prediction by which steps are chained, on costs that are given and not measured."""

import pytest

from headrace.engine.scheduler.balance import Model


def links(steps_us, workers=1, cpus=8, cpu_us=None, others_us=0, edge_us=1, link_us=0, **more):
    edges = [0, *[edge_us] * (len(steps_us) - 1), 0]
    cpu_us = sum(steps_us) if cpu_us is None else cpu_us
    return Model(steps_us, edges, [link_us] * len(steps_us), workers, cpu_us, cpus, others_us, **more).joined(
        set()
    )


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        pytest.param({"steps_us": [0.3] * 5}, {1, 2, 3, 4}, id="steps that cost less than an edge"),
        pytest.param({"steps_us": [0.5, 0.2], "link_us": 1}, set(), id="items that a link must copy too"),
        pytest.param({"steps_us": [100, 100], "edge_us": 300}, {1}, id="large items"),
        pytest.param({"steps_us": [900] * 3, "cpu_us": 9, "cpus": 2}, set(), id="steps that wait"),
        pytest.param({"steps_us": [900] * 2, "cpus": 2}, set(), id="heavy steps with a core each"),
        pytest.param({"steps_us": [900] * 3, "workers": 2, "cpus": 2}, {1, 2}, id="full cores"),
        pytest.param({"steps_us": [900] * 4, "cpus": 2}, {1, 3}, id="a chain for each core"),
        pytest.param({"steps_us": [900, 20, 30]}, {2}, id="light steps beside a heavy one"),
        pytest.param({"steps_us": [900] * 3, "others_us": 5000}, {1, 2}, id="a slower node elsewhere"),
        pytest.param(
            {"steps_us": [9, 900, 9], "workers": 2, "cpus": 2, "long_lead_cost": float("inf")},
            {2},
            id="too much work for one input of the head",
        ),
    ],
)
def test_steps_are_linked_where_that_costs_no_time(case, expected):
    assert links(**case) == expected
