"""These checks take minutes of one core, so they run beside the other tests, at the lowest priority.

They need processes of their own anyway, since Triton chooses its interpreter once, at import.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

_queue = ThreadPoolExecutor(1)
_outcomes, _processes = {}, []


def _run(file, selection="", interpreted=False):
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name(file), "-k", selection]
    interprets = interpreted and not torch.cuda.is_available()
    environment = os.environ | {"TRITON_INTERPRET": str(int(interprets)), "OMP_NUM_THREADS": "1"}
    process = psutil.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    _processes.append(process)
    process.nice(19 if psutil.POSIX else psutil.IDLE_PRIORITY_CLASS)
    output = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, *output)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: bool(item.get_closest_marker("aside")))
    for item in () if config.option.collectonly else items:
        if mark := item.get_closest_marker("aside"):
            _outcomes[item.nodeid] = _queue.submit(_run, *mark.args, **mark.kwargs)


def pytest_unconfigure():
    _queue.shutdown(wait=False, cancel_futures=True)
    for process in _processes:
        with suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                each.kill()


@pytest.fixture
def outcome(request):
    return lambda: _outcomes[request.node.nodeid].result(timeout=900)
