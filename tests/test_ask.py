"""What `antiphon ask` refuses before it loads a model."""

import pytest

from antiphon.cli.ask import ask
from antiphon.cli.flags import build_parser
from antiphon.protocol.errors import InvalidRequest


@pytest.mark.parametrize(
    ("flag", "value", "field"),
    [("--cfg-text-scale", "101", "guidance_scale"), ("--steps", "201", "num_inference_steps")],
)
def test_a_drawing_flag_out_of_range(tmp_path, flag, value, field):
    words = ["ask", "A cat", "--model", str(tmp_path), "--draw", str(tmp_path / "cat.png"), flag, value]
    with pytest.raises(InvalidRequest, match=f"`{field}` must be between"):
        ask(build_parser().parse_args(words))
