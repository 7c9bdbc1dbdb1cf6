"""Runs a Ray of one node. Prints its address, and ends it when the standard input closes."""

import logging
import os
import sys

import ray

_STORE_BYTES = 2**30  # It holds only the pieces of large messages that are on their way.


def main() -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    context = ray.init(
        "local",
        include_dashboard=False,
        # Without the dashboard and usage statistics, its process would still start, and ask three clouds'
        # metadata services where it is. Given a port that cannot be bound, Ray goes on without it.
        dashboard_port=-1,
        resources={"TPU": 0},  # Having found one, Ray would ask a metadata service about it.
        object_store_memory=_STORE_BYTES,
        log_to_driver=False,
        logging_level=logging.CRITICAL,  # That port is logged as an error.
    )
    with answer:
        print(context.address_info["gcs_address"], file=answer)
    sys.stdin.read()


if __name__ == "__main__":
    main()
