"""A flag that is given twice. Lists add up. Otherwise the last wins, to override a wrapper's flags."""

import logging
from argparse import Action, ArgumentParser, BooleanOptionalAction, Namespace
from typing import Any

STATED = "stated"  # In the namespace: the flags that were on the command line, by their field


def note_repeat(flag: str, earlier: object, later: object) -> None:
    if earlier != later:
        logging.getLogger(__name__).warning(
            "%s is given twice: %s is used, and not %s.", flag, later, earlier
        )


def _store(action: Action, namespace: Namespace, value: Any) -> None:
    stated = vars(namespace).setdefault(STATED, set())
    if action.dest in stated and action.nargs in ("+", "*"):
        value = [*getattr(namespace, action.dest), *value]
    elif action.dest in stated:
        note_repeat(action.option_strings[0], getattr(namespace, action.dest), value)
    stated.add(action.dest)
    setattr(namespace, action.dest, value)


class _Value(Action):
    def __call__(self, parser: Any, namespace: Namespace, values: Any, option_string: Any = None) -> None:
        _store(self, namespace, values)


class _Switch(BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: Namespace, values: Any, option_string: Any = None) -> None:
        _store(self, namespace, not option_string.startswith("--no-"))


class Parser(ArgumentParser):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.register("action", None, _Value)
        self.register("action", BooleanOptionalAction, _Switch)
