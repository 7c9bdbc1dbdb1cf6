"""The flags of `antiphon ask`."""

from argparse import ArgumentParser, BooleanOptionalAction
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
    ask.add_argument("--think", action=BooleanOptionalAction, help="reason, or plan the picture, first")
    ask.add_argument("--max-think-tokens", type=positive, metavar="N")
    ask.add_argument("--model", help=MODEL_HELP)
    ask.add_argument("--max-tokens", type=positive, metavar="N")
    ask.add_argument("--temperature", type=float)
    ask.add_argument("--seed", type=int)
    drawing = ask.add_argument_group("drawing", "With --image, the picture is an edit of it.").add_argument
    drawing("--draw", type=Path, metavar="FILE", help="answer with a .png, .jpg or .webp picture")
    drawing("--size", metavar="WIDTHxHEIGHT")
    drawing("--num-inference-steps", "--steps", type=int, metavar="N")
    drawing("--negative-prompt", metavar="TEXT", help="what to keep out of the picture")
    drawing("--guidance-scale", "--cfg-text-scale", type=float, metavar="X", help="how closely to obey words")
    drawing("--cfg-img-scale", type=float, metavar="X", help="how closely to follow --image")
    add_model_flags(ask)
