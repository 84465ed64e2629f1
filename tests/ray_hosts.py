"""A Ray cluster of three hosts on this machine, with one CPU each. The first is the caller's."""

import psutil
from loopback import is_isolated

_QUICK_VERDICTS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
"""By default Ray takes a quarter of a minute to declare a host dead."""


class Hosts:
    def __init__(self, object_store_bytes=200 << 20):
        assert is_isolated(), "start Ray only through tests/loopback.py"
        from ray.cluster_utils import Cluster

        self._cluster, self._object_store_bytes = Cluster(), object_store_bytes
        self._nodes = {}
        for zone in ("home", "east", "west"):
            self.add(zone)
        self.address = self._cluster.address

    def add(self, zone):
        self._nodes[zone] = self._cluster.add_node(
            num_cpus=1,
            num_gpus=2 * (zone == "west"),
            labels={"zone": zone},
            object_store_memory=self._object_store_bytes,
            include_dashboard=False,
            **({"_system_config": _QUICK_VERDICTS} if zone == "home" else {}),
        )

    def remove(self, zone):
        """With SIGKILL, so that Ray has no warning."""
        self._cluster.remove_node(self._nodes.pop(zone), allow_graceful=False)

    def restore(self):
        for zone in {"east", "west"} - self._nodes.keys():
            self.add(zone)

    def id(self, zone):
        return self._nodes[zone].node_id

    def zone_of(self, pid):
        """By descent from a raylet. What the caller's own supervisor has started is at home."""
        raylets = {node.all_processes["raylet"][0].process.pid: zone for zone, node in self._nodes.items()}
        return next((raylets[p.pid] for p in psutil.Process(pid).parents() if p.pid in raylets), "home")

    def close(self):
        self._cluster.shutdown()
