"""What the command runs, the most telling first. Each group's limits add up to under eight minutes."""

from collections.abc import Collection

from benchmarks.gpu.trial import Part

_QWEN = {"families": ("qwen3_omni",), "data": "qwen3-omni"}
_MINICPM = {"families": ("minicpm_o",), "data": "minicpm-o"}
_BAGEL = {"families": ("bagel",), "data": "bagel"}

MACHINE = Part("machine", "machine:describe", 240)  # The first imports on a new machine are slow.
GROUPS = {
    "checks": (
        Part("qwen3-omni-goldens", "goldens:check", 400, is_timed=False, **_QWEN),
        Part("kernels", "kernels:check", 400, ("none",), is_timed=False),
        Part("layers", "layers:check", 400, is_timed=False),
        Part("vocoder", "vocoder:check", 400, is_timed=False, **_QWEN),
        Part("sampler", "sampler:check", 400, is_timed=False),
        Part("minicpm-o-goldens", "minicpm:check", 400, is_timed=False, **_MINICPM),
        Part("bagel-goldens", "bagel:check", 400, is_timed=False, **_BAGEL),
        Part("edge-cases", "edge_cases:check", 400, is_timed=False),
    ),
    "speech": (
        Part("qwen3-omni", "speed:ours", 280, ("none",), **_QWEN),
        Part("transformers", "speed:theirs", 180, data="qwen3-omni"),
    ),
    "others": (
        Part("minicpm-o", "minicpm:time_units", 240, **_MINICPM),
        Part("bagel", "bagel:time_picture", 220, **_BAGEL),
    ),
    "small": (
        Part("cascade", "cascade:time_answers", 300, families=("llm", "smolvlm", "whisper")),
        Part("transformers-backend", "cascade:time_transformers", 80, families=("transformers_backend",)),
        Part("piper", "cascade:time_voice", 80, families=("piper",), is_optional=True),
    ),
    "tuning": (
        Part("alternatives", "alternatives:time_both", 340),
        Part("sampling", "sampler:time_steps", 120),
    ),
    "int8": (
        Part("kernels-int8", "kernels:check", 210, ("int8",)),
        Part("qwen3-omni-int8", "speed:ours", 260, ("int8",), **_QWEN),
    ),
    "int4": (
        Part("kernels-int4", "kernels:check", 140, ("int4",)),
        Part("qwen3-omni-int4", "speed:ours", 320, ("int4",), **_QWEN),
    ),
}


def chosen(names: Collection[str]) -> list[list[Part]]:
    groups = ([part for part in parts if {group, part.name} & {*names}] for group, parts in GROUPS.items())
    return [parts for parts in groups if parts]
