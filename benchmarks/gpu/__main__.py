"""Checks every family on a GPU, and times its full size on random weights."""

import argparse
import os
import sys
from pathlib import Path

from benchmarks.gpu.parts import GROUPS, MACHINE, chosen
from benchmarks.gpu.runner import Runner

ROOT = Path(__file__).resolve().parents[2]


def _flags() -> argparse.Namespace:
    listing = (f"  {group}: {' '.join(part.name for part in parts)}" for group, parts in GROUPS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(["groups, and their parts:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, names = parser.add_argument, [*GROUPS, *(part.name for parts in GROUPS.values() for part in parts)]
    add("--only", nargs="+", choices=names, default=[*GROUPS], metavar="NAME", help="groups or parts")
    add("--dry-run", action="store_true", help="run on the CPU, at a tiny size")
    add("--pack", type=Path, metavar="DIR", help="only copy the data there, with its media decoded")
    add("--source", type=Path, metavar="DIR", default=ROOT.parent / "shared/models", help="the data")
    add("--output", type=Path, metavar="FILE", help="add each result to it, as a line of JSON")
    add("--minutes", type=float, default=8, help="for each group (default: %(default)s)")
    add("--jobs", type=int, default=max(1, (os.cpu_count() or 1) // 2), help="untimed parts at once")
    return parser.parse_args()


def main() -> None:
    flags = _flags()
    os.environ["TRITON_INTERPRET"] = str(int(flags.dry_run))
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if flags.pack:
        from benchmarks.gpu.packing import pack

        return pack(flags.source, flags.pack)
    runner = Runner(flags.source, flags.output, flags.dry_run, 60 * flags.minutes, flags.jobs)
    sys.exit(runner.run(MACHINE, chosen(flags.only)))


if __name__ == "__main__":
    main()
