"""Runs a Ray of one node. Prints its address, and ends it when the standard input closes."""

import logging
import os
import sys
from unittest import mock

import ray
from ray._private.node import Node

_STORE_BYTES = 2**30  # It holds only the pieces of large messages that are on their way.


def main() -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # No setting turns these off. Even with the dashboard and usage statistics off, the first asks three
    # clouds' metadata services where it is. The others serve an autoscaler and Ray's own log files.
    unwanted = dict.fromkeys(("start_api_server", "start_monitor", "start_log_monitor"), mock.DEFAULT)
    with mock.patch.multiple(Node, **unwanted):
        context = ray.init(
            "local",
            include_dashboard=False,
            resources={"TPU": 0},  # Having found one, Ray would ask a metadata service about it.
            object_store_memory=_STORE_BYTES,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    with answer:
        print(context.address_info["gcs_address"], file=answer)
    sys.stdin.read()


if __name__ == "__main__":
    main()
