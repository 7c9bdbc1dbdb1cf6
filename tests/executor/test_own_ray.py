"""The Ray that a server starts for itself, and what is said when there is none to be had."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import yaml

from antiphon.compat.deploy.resolve import resolve
from antiphon.executor.client import WorkerClient
from antiphon.executor.on_ray import connection
from antiphon.executor.placement import placements
from antiphon.protocol.config import EngineConfig
from tests.nodes import is_alive
from tests.server.served import start, wait_until

RAY = "--distributed-executor-backend", "ray"


@pytest.mark.parametrize(
    ("is_installed", "address", "why"),
    [(False, None, '".[ray]"'), (True, "ray://127.0.0.1:1", "the head's host:port")],
)
def test_what_cannot_work_is_refused_at_once(is_installed, address, why, monkeypatch):
    monkeypatch.setattr(connection, "find_spec", lambda name: is_installed)
    config = EngineConfig(distributed_executor_backend="ray", ray_address=address)
    with closing(WorkerClient(config)) as client:
        assert why in client.ready.exception(60).message


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_it_keeps_to_loopback_and_ends_with_the_server(tiny_llama, tmp_path, ending):
    with start(tmp_path, tiny_llama, *RAY, "--num-replicas", 3) as served:
        assert served.answer({"type": "text", "text": "Hello"}).json()["usage"]["completion_tokens"]
        assert served.greeting.count("Warming up") == 3 and served.metrics()["antiphon:replica_up"] == 9
        members = psutil.Process(served.process.pid).children(recursive=True)
        hosts = {link.laddr.ip for member in members for link in member.net_connections()}
        assert hosts and all(host.endswith("127.0.0.1") for host in hosts)
        assert not any("dashboard.py" in " ".join(member.cmdline()) for member in members)
        served.process.send_signal(ending)
        assert served.process.wait(60) in (0, -ending)
        wait_until(lambda: not any(map(is_alive, members)))
        assert served.new_output() == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "why"),
    [("--device cuda --num-replicas 64", "too small"), ("--ray-address {}", "Could not join")],
)
def test_a_server_with_nowhere_to_run_says_why(tiny_llama, flags, why):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        flags = flags.format(f"127.0.0.1:{closed.getsockname()[1]}").split()
        command = [sys.executable, "-m", "antiphon", "serve", tiny_llama, "--port", "0", *RAY, *flags]
        environment = os.environ | connection.LOCAL_SETTINGS
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode and why in result.stderr and "Traceback" not in result.stderr


def test_the_kuberay_examples_deploy_file_places_what_it_says(tmp_path):
    example = Path(__file__).parents[2] / "examples/kuberay/qwen3-omni.yaml"
    (path := tmp_path / "deploy.yaml").write_text(
        next(yaml.safe_load_all(example.read_text()))["data"][path.name]
    )
    config = EngineConfig(**resolve({"deploy_config": path, "device": "cuda", "ray_address": "auto"}))
    held = [([*filter(each.holds, range(3))], each.devices) for each in placements(config)]
    assert held == [([0], (0, 1)), *[([1, 2], (2,))] * 2]
