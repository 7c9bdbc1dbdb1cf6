"""How many replies satisfy their JSON schema at temperature 1, and what enforcing it costs in decode speed.

Each reply is followed by a free one of as many tokens, to the same prompt. Decode time runs from the first
token to the last. The schemas bound their strings and lists: otherwise a small model may write on until it
is cut short.
"""

import argparse
import json
import statistics
import time
from typing import Any

import httpx
import jsonschema

from benchmarks.harness.report import print_machine, print_table, progress
from benchmarks.harness.server import connect, serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Schema = dict[str, Any]


def record(**properties: Schema) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def text(most: int) -> Schema:
    return {"type": "string", "maxLength": most}


def number(least: int, most: int) -> Schema:
    return {"type": "integer", "minimum": least, "maximum": most}


def several(items: Schema, least: int, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


STRING, FLAG = text(120), {"type": "boolean"}
TOWN = record(name=text(20), river={"anyOf": [text(20), {"type": "null"}]})
SCHEMAS = {
    "a person": record(name=STRING, age={"type": "integer"}, city=STRING, married=FLAG),
    "a review of a film": record(summary=STRING, mood={"enum": ["good", "mixed", "bad"]}, stars=number(1, 5)),
    "a recipe": record(
        title=text(40), ingredients=several(record(name=text(20), grams=number(1, 999)), 2, 4)
    ),
    "a meeting": record(day={"type": "string", "format": "date"}, guests=several(STRING, 1, 3)),
    "a product": record(
        code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}, price={"type": "number"}, name=STRING
    ),
    "two towns": {"$defs": {"town": TOWN}}
    | record(north={"$ref": "#/$defs/town"}, south={"$ref": "#/$defs/town"}),
    "a shape": record(
        shape={"anyOf": [record(radius=number(1, 99)), record(sides=number(3, 8))]}, colour=STRING
    ),
    "three fruits": several(STRING, 3, 3),
    "a customer": record(
        email={"type": "string", "format": "email", "maxLength": 60},
        address=record(street=text(40), country={"enum": ["France", "日本", "Perú"]}),
        phone={"type": ["string", "null"], "maxLength": 20},
    ),
    "a book": record(title=STRING, year=number(1450, 2030), tags=several(text(15), 0, 4))
    | {"required": ["title"]},
}


def generate(client: httpx.Client, subject: str, seed: int, **fields: Any) -> tuple[str, int, float]:
    """The reply, its tokens, and the seconds from its first token to its last."""
    body = {"messages": [{"role": "user", "content": f"Describe {subject} briefly, in JSON."}], "seed": seed}
    body |= {"temperature": 1, "stream": True, "return_token_ids": True, **fields}
    content, times = "", []
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.iter_lines():
            if line.startswith("data: {") and (choice := json.loads(line[6:])["choices"][0]).get("token_ids"):
                content += choice["delta"].get("content", "")
                times.append(time.perf_counter())
    return content, len(times), times[-1] - times[0]


def satisfies(content: str, schema: Schema) -> bool:
    try:
        jsonschema.validate(json.loads(content), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        progress(f"Not valid: {content[:300]!r}")
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--replies", type=int, default=100)
    flags = parser.parse_args()
    valid, tokens, pairs = 0, 0, []
    with serve(flags.model) as server, connect(server.url) as client:
        for seed in range(flags.replies):
            subject, schema = list(SCHEMAS.items())[seed % len(SCHEMAS)]
            format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
            content, count, bound = generate(client, subject, seed, response_format=format)
            free = generate(client, subject, seed, max_tokens=count, ignore_eos=True)[2]
            valid, tokens = valid + satisfies(content, schema), tokens + count
            pairs.append((bound, free))
    total = sum(bound for bound, _ in pairs) / sum(free for _, free in pairs)
    median = statistics.median(bound / free for bound, free in pairs)
    print_table(
        ["Valid replies", "Tokens", "Extra decode time, in all", "Median of replies"],
        [[f"{valid} of {flags.replies}", tokens, f"{total - 1:+.1%}", f"{median - 1:+.1%}"]],
    )
    print_machine("antiphon", "llguidance")


if __name__ == "__main__":
    main()
