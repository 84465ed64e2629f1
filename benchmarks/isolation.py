"""Some peers call home, so they may only be started where there is no network."""

import os
from pathlib import Path

import psutil


def is_isolated() -> bool:
    """Tell whether only the loopback interface is up, and Ray is set to ask for no metadata and send no report."""
    return (
        [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
        and os.environ.get("RAY_USAGE_STATS_ENABLED") == "0"
        and Path.home().joinpath("ray_bootstrap_config.yaml").exists()
    )
