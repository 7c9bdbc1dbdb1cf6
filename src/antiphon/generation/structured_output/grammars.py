"""Describes to llguidance what an answer or a call must look like."""

import json

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from antiphon.generation.parsers.markup import CallMarkers
from antiphon.generation.parsers.schemas import parameters_of
from antiphon.generation.structured_output.notations import Rules, json_rule, literal
from antiphon.protocol.requests import Grammar, Tools


def _answer(grammar: Grammar) -> str:
    match grammar.kind:
        case "json":
            return f"start: {json_rule(grammar.source, is_strict=True)}"
        case "regex":
            return f"start: /{regex_to_lark(grammar.source, 'dw')}/"
        case "choice":
            return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, grammar.source))}"
    try:
        return any_to_lark(grammar.source)
    except Exception as error:  # The converter raises no narrower kind.
        raise ValueError(error) from error


def _calls(tools: Tools, markers: CallMarkers, allows_text: bool) -> list[str]:
    """Defines the rule `calls`."""
    rules = Rules(markers)
    bodies = [
        rules.call(function["name"], parameters_of(definition), bool(function.get("strict")))
        for definition in tools.definitions
        if tools.named in (None, (function := definition["function"])["name"])
    ]
    opener = literal(markers.opener)
    call = '"\\n" BARE call "\\n"' if markers.bare_opener else "call"
    lines = [*rules.lines, f"call: {' | '.join(bodies)}", f"body: {call} {literal(markers.closer)}"]
    starts = "lead body"
    if markers.bare_opener:
        lines += [f"BARE: {literal(markers.bare_opener)}", "bare[lazy]: TEXT BARE"]
        starts += " | bare call"
    lines += [f"lead[lazy]: TEXT {opener}", "TEXT: /(?s:.*)/"]
    if allows_text:
        return [*lines, f"calls: ({starts})* TEXT"]
    more = f'("\\n"? {opener} body)*' if tools.parallel else ""
    return [*lines, f"calls: {opener} body {more}"]


def describe(
    grammar: Grammar | None, tools: Tools | None, markers: CallMarkers | None, after_space: bool
) -> str:
    """What may follow the reasoning. With `after_space`, a first space will be dropped."""
    options, lines, others = [], [], []
    if tools and markers:
        is_free = tools.choice == "auto" and not grammar
        lines = _calls(tools, markers, is_free)
        options.append('" "? calls' if after_space and not is_free else "calls")
    if grammar and not (tools and tools.choice == "required"):
        space = "" if not after_space else '" "?' if grammar.kind == "json" else '" "'
        options.append(f"{space} @answer")
        others.append({"name": "answer", "lark_grammar": _answer(grammar)})
    # Working out all the text that a grammar forces, to spell it in the usual way, can take any time.
    main = "\n".join(['%llguidance {"no_forcing": true}', f"start: {' | '.join(options)}", *lines])
    return json.dumps({"grammars": [{"lark_grammar": main}, *others]})
