"""Markdown tables, and a note of what they were measured on."""

import platform
import subprocess
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

import psutil


def cores() -> int:
    """Physical cores that this process may use."""
    physical = psutil.cpu_count(logical=False) or 1
    process = psutil.Process()
    return min(physical, len(process.cpu_affinity())) if hasattr(process, "cpu_affinity") else physical


def cpu_name() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    if sys.platform == "linux":
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        info = {key.strip(): value.strip() for key, _, value in lines}
        # Virtual machines often hide the generation from the name.
        if {"model name", "cpu family", "model"} <= info.keys():
            return f"{info['model name']} (family {info['cpu family']}, model {info['model']})"
    return platform.processor() or platform.machine()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        cells = (" ".join(str(cell).split()).replace("|", r"\|") for cell in row)
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def machine(*packages: str) -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    return f"{cpu_name()}, {cores()} cores, {platform.system()}; {versions}"


def print_machine(*packages: str) -> None:
    print(machine(*packages))


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
