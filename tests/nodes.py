"""A real Ray cluster on this machine's loopback. Each node claims four cores and two GPUs."""

import contextlib
import json
import os
import subprocess
import sys

import psutil

from antiphon.executor.on_ray.connection import HEAD_COMMAND, LOCAL_SETTINGS
from tests.server.served import wait_until

SETTINGS = LOCAL_SETTINGS | {
    "RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 4, "GPU": 2, "TPU": 0}),
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "300",  # Ray would take 15 s to give a node up.
    "OMP_NUM_THREADS": "1",
}
# As ray.cluster_utils adds a node. Its head would ask cloud metadata services where it is, and ours does not.
JOIN = """
import sys
from ray._private import node, parameter
options = {"object_store_memory": 2**29, "include_log_monitor": False}
node.Node(parameter.RayParams(gcs_address=sys.argv[1], **options))
sys.stdin.read()
"""


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Node:
    def __init__(self, command):
        """It ends with its standard input, and so with this process."""
        pipe = subprocess.PIPE
        self.process = psutil.Popen(
            command, stdin=pipe, stdout=pipe, text=True, env=os.environ | SETTINGS, process_group=0
        )

    def members(self):
        return [self.process, *self.process.children(recursive=True)] if self.process.poll() is None else []

    def signal(self, number):
        for member in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def kill(self):
        self.signal(9)
        self.process.communicate()


class Nodes:
    """`head` is where the tests' own process joins."""

    def __init__(self):
        self.head = Node(HEAD_COMMAND)
        self.address = self.head.process.stdout.readline().strip()
        self.flags = {"distributed_executor_backend": "ray", "ray_address": self.address}
        self.other = None

    def have_two(self):
        import ray

        if not (self.other and self.other.members()):
            wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 1)
            self.other = Node([sys.executable, "-c", JOIN, self.address])
        wait_until(lambda: ray.cluster_resources()["CPU"] == 8)

    def of(self, pid):
        (node,) = (node for node in (self.head, self.other) if pid in [each.pid for each in node.members()])
        return node

    def close(self):
        for node in filter(None, (self.other, self.head)):
            if node.members():
                node.kill()
