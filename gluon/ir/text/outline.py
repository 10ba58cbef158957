"""A first look over the text, for the things that the parser needs before it gets to them."""

from __future__ import annotations

import re
from collections import defaultdict

from gluon.ir.text.scanner import STRING, SUFFIX

_LANDMARK = re.compile(
    rf"""(?P<target>(?:\bttg\.target|"ttg\.target")\s*+=) | {STRING.pattern} | "[^\n]* | //[^\n]*
    | (?P<open>\{{) | (?P<close>\}}) | (?P<alias>[\#!][\w$.]++\s*+=)
    | (?:\bcf\.br|[,\[])\s*+(?P<jump>\^{SUFFIX}) | (?P<label>\^{SUFFIX})""",
    re.VERBOSE,
)


class Outline:
    """All numbers are positions in the text. A region is known by the position of its opening brace."""

    def __init__(self, text: str) -> None:
        self.aliases: list[int] = []
        self.module_attributes: int | None = None  # the braces that hold the target
        self.ends: dict[int, int] = {}  # each opening brace's partner
        self.labels: dict[int, list[tuple[int, str]]] = defaultdict(list)
        self.jumps: dict[int, list[tuple[int, str]]] = defaultdict(list)
        braces: list[int] = []
        for match in _LANDMARK.finditer(text):
            role = match.lastgroup
            if role == "open":
                braces.append(match.start())
            elif not braces:
                self.aliases += [match.start()] * (role == "alias")
            elif role == "close":
                self.ends[braces.pop()] = match.start()
            elif role == "target" and self.module_attributes is None:
                self.module_attributes = braces[-1]
            elif role in ("jump", "label"):
                (self.jumps if role == "jump" else self.labels)[braces[-1]].append((match.start(role), match[role]))
