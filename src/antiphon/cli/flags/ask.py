"""The flags of `antiphon ask`."""

from argparse import ArgumentParser
from pathlib import Path

from antiphon.cli.flags.model import MODEL_HELP, add_model_flags, positive


def add_flags(ask: ArgumentParser) -> None:
    ask.add_argument("question", nargs="?", default="")
    for kind in ("image", "audio", "video"):
        ask.add_argument(
            f"--{kind}", type=Path, action="append", default=[], metavar="FILE", help="may be repeated"
        )
    ask.add_argument(
        "--speak", type=Path, metavar="FILE", help="save the spoken answer, in the format of its suffix"
    )
    ask.add_argument("--model", help=MODEL_HELP)
    ask.add_argument("--max-tokens", type=positive, metavar="N")
    ask.add_argument("--temperature", type=float)
    ask.add_argument("--seed", type=int)
    add_model_flags(ask)
