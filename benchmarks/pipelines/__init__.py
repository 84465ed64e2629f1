"""Whole pipelines are timed here beside their peers: `python -m benchmarks pipelines`, or a row by its name.

Headrace gets one node for each step, two workers on each step that takes them, and its defaults, so recovery is on.
Peers get two workers and their best tuning, and may merge the steps by hand. All must give the same results in the
same order.

Each measurement runs in a fresh process. For every contender, the timed span holds starting its processes, the work
and the consumer's reading of each result. It ends when the contender returns, which Headrace does once its processes
have ended. Generating the inputs, importing libraries in the calling process and checking output files lie outside it.
CPU seconds are those of the calling process and all its descendants over the same span.

To profile a workload, make it and run its flow:

    workload = Corpus(Inputs(quick=True))
    with Carrier(workload.flow(Path("out"))) as carrier:
        workload.drive(carrier)
"""
