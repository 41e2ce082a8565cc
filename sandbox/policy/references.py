"""What a CEL expression refers to. The library keeps its syntax tree to itself."""

import re
from dataclasses import dataclass, field

_WORD = re.compile(
    r"""//[^\n]*
      | (?:[bB]?[rR]|[rR][bB])(?P<raw>"{3}|'{3}|"|').*?(?P=raw)
      | [bB]?(?P<quote>"{3}|'{3}|"|')(?:\\.|[^\\])*?(?P=quote)
      | \w+ | \S""",
    re.VERBOSE | re.DOTALL,
)
_LOOPS = ("all", "exists", "exists_one", "map", "filter")
_TEXT_MATCHES = ("startsWith", "endsWith", "contains", "matches")
_PARSERS = ("host", "domain", "within")
_EQUALS = (["=", "="], ["!", "="])
_PLAIN_VALUE = re.compile(r""" "[^"\\]*" | '[^'\\]*' | [0-9]{1,18} """, re.VERBOSE)


@dataclass(slots=True)
class References:
    arguments: set[str] = field(default_factory=set)
    guarded: set[str] = field(default_factory=set)  # arguments inside has(...)
    matched_as_text: set[str] = field(default_factory=set)
    parsed: set[str] = field(default_factory=set)  # given whole to a helper
    not_null: set[str] = field(default_factory=set)  # used otherwise than with ==, != or in
    compared: list[tuple[str, str | int]] = field(default_factory=list)  # argument, fixed value
    hosts: list[str | int] = field(default_factory=list)  # compared with host() or domain()
    patterns: list[str] = field(default_factory=list)  # each with its quotes
    matches_part_of_host: bool = False  # as endsWith("example.com") does in notexample.com
    reads_all: bool = False  # uses `args` as a whole
    # The ways in which work can grow faster than the arguments:
    rescans: bool = False  # a loop looks at the arguments again on every turn
    searches: bool = False  # looks for one argument inside another
    resolves_many: bool = False  # a loop calls within()
    builds_list: bool = False  # map and filter copy their result on every turn


def find_references(text: str) -> References:
    """`text` has compiled, so its brackets and quotes are balanced."""
    words = [match[0] for match in _WORD.finditer(text) if not match[0].startswith("//")]
    words = _without_lower_ascii(words) + [""] * 6
    # A rule must never miss an argument because a quote was misread here.
    found = References(reads_all=text.count("args") != words.count("args"))
    callers: list[str] = []  # the word before each open bracket
    items_of: dict[str, str] = {}  # a loop's variable, and the argument that it runs over
    for index, word in enumerate(words):
        before, after = words[index - 1], words[index + 1 : index + 7]
        in_loop = any(caller in _LOOPS for caller in callers)
        if word == "(":
            callers.append(before)
        elif word == ")":
            if callers.pop() in ("host", "domain"):
                _note_host(found, words, index + 1)
        elif word == "args" and before == ".":
            found.reads_all = True
        elif word == "args":
            found.rescans |= in_loop
            _note_argument(found, after, callers[-1:] == ["has"], items_of)
            if after[0] == "." and after[1] in found.arguments:
                _note_use(found, words, index)
        elif word in items_of and before != "." and after[1] in _TEXT_MATCHES:
            found.matched_as_text.add(items_of[word])
        elif after[:1] == ["("]:
            _note_call(found, word, after[1:], in_loop)
    return found


def _without_lower_ascii(words: list[str]) -> list[str]:
    """So that `args.url.lowerAscii().contains(...)` reads as the text match that it is."""
    kept: list[str] = []
    for word in words:
        kept.append(word)
        if kept[-4:] == [".", "lowerAscii", "(", ")"]:
            del kept[-4:]
    return kept


def _note_argument(
    found: References, after: list[str], guarded: bool, loops: dict[str, str]
) -> None:
    if after[0] == "." and after[1].isidentifier() and after[2] != "(":
        name, rest = after[1], after[2:]
    elif after[0] == "[" and re.fullmatch(r"""["'][^"'\\]+["']""", after[1]) and after[2] == "]":
        name, rest = after[1][1:-1], after[3:]
    else:
        found.reads_all = True
        return
    found.arguments.add(name)
    if guarded:
        found.guarded.add(name)
    if rest[0] == "." and rest[1] in _TEXT_MATCHES:
        found.matched_as_text.add(name)
    elif rest[0] == "." and rest[1] in _LOOPS:
        loops[rest[-1]] = name


def _note_use(found: References, words: list[str], index: int) -> None:
    """Of the `args.name` at `index`."""
    name, before, after = words[index + 2], [words[index - 2], words[index - 1]], index + 3
    if before[0] in _PARSERS and words[after] in (")", ","):
        found.parsed.add(name)
    if not (before in _EQUALS or words[after : after + 2] in _EQUALS or words[after] == "in"):
        found.not_null.add(name)
    if before[1] != "+":
        found.compared += [(name, value) for value in _compared_with(words, after)]


def _note_host(found: References, words: list[str], after: int) -> None:
    found.hosts += _compared_with(words, after)
    method = words[after + 1]
    if method in _TEXT_MATCHES[:3]:
        whole_labels = method == "endsWith" and not re.match(r"""["']\w""", words[after + 3])
        found.matches_part_of_host |= not whole_labels


def _compared_with(words: list[str], index: int) -> list[str | int]:
    """The values in an `== "a"`, `!= 1` or `in ["a", "b"]` that starts at `index`."""
    values: list[str | int] = []
    if words[index : index + 2] in (*_EQUALS, ["in", "["]):
        for at in range(index + 2, len(words), 2):
            word, following = words[at : at + 2]
            if not _PLAIN_VALUE.fullmatch(word) or following not in ("", *",])&|?"):
                break
            values.append(int(word) if word.isdigit() else word[1:-1])
            if (words[index], following) != ("in", ","):
                break
    return values


def _note_call(found: References, name: str, inside: list[str], in_loop: bool) -> None:
    is_literal = inside[0].endswith(("'", '"')) and inside[1] == ")"
    if name == "matches":
        if not is_literal:  # a pattern that the model chose could take minutes
            raise ValueError('matches() needs a fixed pattern, as in args.name.matches("^a+$").')
        found.patterns.append(inside[0])
    from_context = inside[:2] == ["context", "."] and inside[3] == ")"
    found.searches |= name == "contains" and not (is_literal or from_context)
    found.builds_list |= name in ("map", "filter")
    found.rescans |= in_loop and name in _LOOPS
    found.resolves_many |= in_loop and name == "within"
