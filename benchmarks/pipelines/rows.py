"""This module chooses and tunes each row's contenders, runs them in turn and prints the figures."""

import functools
import importlib.util
import os
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

from ..isolation import is_isolated
from ..timing import rounds
from .many_cores import cpu_shares
from .measure import Cost, in_fresh_process, measure
from .workload import Contender, Inputs, Workload

ROWS = {
    "corpus": ["corpus:Corpus"],
    "photos": ["photos:Photos"],
    "stages": ["stages:Stages"],
    "records": ["records:Records", "records:SlowRecords"],
    "purchases": ["purchases:Purchases"],
    "keyed": ["keyed:Keyed"],
    "overlap": ["overlap:Overlap"],
    "many-cores": ["corpus:Corpus", "photos:Photos"],
}
"""A row's workloads are imported only when it runs, so that the other rows' libraries need not be installed."""
_OURS = "Headrace"
_QUIET = ("DO_NOT_TRACK", "HF_HUB_OFFLINE")


@dataclass(frozen=True)
class Plan:
    inputs: Inputs
    repeats: int
    only: list[str]
    """If there are any words here, a contender runs only if its name holds one, in any case."""

    def run(self, row: str) -> None:
        for name in ROWS[row]:
            try:
                make = pkgutil.resolve_name(f"{__package__}.{name}")
                workload = make(self.inputs)
            except (ModuleNotFoundError, FileNotFoundError) as error:
                print(f"\n{row} is skipped: {error}")
                continue
            print(f"\n{row}: {workload.title}", flush=True)
            if row == "many-cores":
                _show_shares(in_fresh_process(cpu_shares, workload, self.repeats))
            else:
                self._compare(workload, make)

    def _compare(self, workload: Workload, make: Callable[[Inputs], Workload]) -> None:
        turns = {}
        for contender in filter(self._takes_part, [Contender(_OURS, workload.headrace), *workload.rivals()]):
            if contender.tuning:
                contender = _tuned(contender, make(replace(self.inputs, quick=True)))
            turns[contender.name] = functools.partial(in_fresh_process, measure, workload, contender)
        if turns:
            _show_costs(rounds(turns, self.repeats), workload.count)
        else:
            print("  There is no contender to run.")

    def _takes_part(self, contender: Contender) -> bool:
        if self.only and not any(word.lower() in contender.name.lower() for word in self.only):
            return False
        if contender.calls_home and self.inputs.quick and not self.only:
            return False
        if obstacle := _obstacle(contender):
            print(f"  {contender.name} is left out: {obstacle}.")
        return not obstacle


def _obstacle(contender: Contender) -> str | None:
    for package in (module.partition(".")[0] for module in contender.imports):
        if importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
    if contender.calls_home and not (is_isolated() and all(os.environ.get(name) == "1" for name in _QUIET)):
        return (
            "it may call home, so start it through tests/loopback.py with DO_NOT_TRACK=1 and HF_HUB_OFFLINE=1"
        )
    return None


def _tuned(contender: Contender, trial: Workload) -> Contender:
    assert contender.tuning
    keyword, values = contender.tuning

    def given(base: Contender, value: int) -> Contender:
        run = functools.partial(base.run, **{keyword: value})
        return replace(base, name=f"{base.name} ({keyword}={value})", run=run)

    [small] = [each for each in trial.rivals() if each.name == contender.name]
    best = min(values, key=lambda value: in_fresh_process(measure, trial, given(small, value))[0].elapsed_s)
    return given(contender, best)


def _show_costs(costs: dict[str, list[Cost]], count: int) -> None:
    """Print the medians and the spread, and beside each peer how many times as fast each Headrace contender is."""
    elapsed_s = {name: [cost.elapsed_s for cost in each] for name, each in costs.items()}
    ours = {name: median(times) for name, times in elapsed_s.items() if name.startswith(_OURS)}
    print(f"  {'':<32}{'median s':>9}{'min to max':>17}{'CPU s':>8}{'items/s':>12}", *ours, sep="   ")
    for name, times in elapsed_s.items():
        middle_s, cpu_s = median(times), median(cost.cpu_s for cost in costs[name])
        spread = f"{min(times):.2f} to {max(times):.2f}"
        ratios = [f"{middle_s / ours[our]:>{len(our) - 1}.2f}x" for our in ours if name not in ours]
        print(
            f"  {name:<32}{middle_s:>9.2f}{spread:>17}{cpu_s:>8.2f}{count / middle_s:>12,.0f}",
            *ratios,
            sep="   ",
        )


def _show_shares(shares: dict[str, list[float]]) -> None:
    print("  Each process that there is only one of has this share of all CPU time, the busiest first:")
    for name, each in sorted(shares.items(), key=lambda pair: -median(pair[1])):
        print(f"  {name:<44}{median(each):>7.1%}   {min(each):.1%} to {max(each):.1%}")
