"""Finds the pieces that `shrink` may try to cut out of a source, and cuts them.

It knows brackets, directives and separators, and no more of C++. A cut may well break the source: a compile decides.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

Removal = tuple[tuple[int, int], ...]  # the start and end of each piece of text that must be cut together

_LITERAL = r"""R"(?P<mark>\w*)\((?s:.*?)\)(?P=mark)"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_WORD = r"\.?\d(?:[eEpP][-+]|[\w.'])*|(?!R\")\w+(?:\.\w+)*"
_TOKEN = re.compile(rf"^[ \t]*#.*|{_WORD}|{_LITERAL}|::|->|\S", re.MULTILINE)
_COMMENT = re.compile(rf"(?P<kept>{_WORD}|{_LITERAL})|//.*|/\*(?s:.*?)\*/")
_OPERATORS = frozenset("+-*/%=,?|^") | {"::", "->"}
_CLOSERS = {"(": ")", "[": "]", "{": "}", "#if": "#endif"}


@dataclass
class _SyntaxNode:
    """A token, or a pair of brackets with all that is between them."""

    kind: str
    start: int
    end: int
    inside: list["_SyntaxNode"] = field(default_factory=list)
    brackets: Removal = ()


def tidied(text: str) -> str:
    """The text without comments, continued lines and empty lines."""
    joined = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\\\n", "")
    return without(_COMMENT.sub(lambda match: match["kept"] or " ", joined), ())


def without(text: str, cuts: Iterable[Removal]) -> str:
    """The text after these cuts, with no empty lines."""
    kept, position = [], 0
    for start, end in sorted(span for cut in cuts for span in cut):
        kept.append(text[position:start])
        position = max(position, end)
    lines = (line.rstrip() for line in " ".join([*kept, text[position:]]).split("\n"))
    return "".join(f"{line}\n" for line in lines if line)


def squeezed(text: str) -> str:
    """The text without indents, and without the spaces that cuts have left."""
    return re.sub(r"(?m)^[ \t]+|(?<= ) +| +(?=[;,)])", "", text)


def statements(text: str, depth: int) -> list[Removal]:
    """A cut for each declaration, statement and directive that is inside `depth` braces or conditionals."""
    level = [_parse(text)]
    for _ in range(depth):
        level = [node.inside for nodes in level for node in nodes if node.kind in ("{", "#if")]
    return [cut for nodes in level for cut in _statements(nodes)]


def wrappers(text: str) -> list[Removal]:
    """Cuts that unwrap a block, a conditional or a bracket, and keep what is inside.

    Each removes the two brackets and what introduces them: the start of a block's statement, or a called function's
    name.
    """
    cuts: list[Removal] = []
    for nodes in _sequences(_parse(text)):
        start = None
        for before, node in zip([None, *nodes], nodes, strict=False):
            start = node.start if start is None else start
            if node.brackets:
                called = before if before and before.kind.isidentifier() and node.kind == "(" else node
                cuts.append(((start if node.kind == "{" else called.start, node.start), *node.brackets))
            start = None if _ends_statement(node) else start
    return cuts


def runs(text: str, length: int) -> list[Removal]:
    """A cut for each run of `length` tokens whose removal may leave valid code.

    A pair of brackets with its contents counts as one token.
    """
    cuts: list[Removal] = []
    for nodes in _sequences(_parse(text)):
        shape = "".join([";", *map(_role, nodes), ";"])
        for index, (first, last) in enumerate(zip(nodes, nodes[length - 1 :], strict=False)):
            before, run, after = shape[index], shape[index + 1 : index + 1 + length], shape[index + 1 + length]
            joins_operands = before == after == "a" and "+" in run
            if ";" not in run and not joins_operands and before + after not in ("++", "+;", ";+"):
                cuts.append(((first.start, last.end),))
    return sorted(cuts)


def _role(node: _SyntaxNode) -> str:
    """Classifies a token: ";" ends a statement, "+" is an operator, and "a" is an operand."""
    return ";" if node.kind == ";" else "+" if node.kind in _OPERATORS else "a"


def _parse(text: str) -> list[_SyntaxNode]:
    """The text's top-level tokens, with each pair of brackets and each conditional grouped into one node."""
    opened = [_SyntaxNode("", 0, 0)]
    for match in _TOKEN.finditer(text):
        directive = re.match(r"\s*#\s*(if|endif|)", match[0])
        node = _SyntaxNode(f"#{directive[1]}" if directive else match[0], *match.span())
        if node.kind == _CLOSERS.get(opened[-1].kind):
            group = opened.pop()
            group.brackets, group.end = ((group.start, group.end), match.span()), node.end
        else:
            opened[-1].inside.append(node)
            if node.kind in _CLOSERS:
                opened.append(node)
    return opened[0].inside


def _sequences(top: list[_SyntaxNode]) -> Iterator[list[_SyntaxNode]]:
    """The top-level nodes, and the nodes inside each pair of brackets at any depth."""
    waiting = [top]
    while waiting:
        yield (nodes := waiting.pop())
        waiting += (node.inside for node in nodes if node.inside)


def _statements(nodes: list[_SyntaxNode]) -> Iterator[Removal]:
    """A cut for each statement among these nodes. A block's statement goes on through a following ";" or `else`."""
    start = None
    for node, after in zip(nodes, [*nodes[1:], None], strict=False):
        start = node.start if start is None else start
        if after is None or (_ends_statement(node) and not (node.kind == "{" and after.kind in (";", "else"))):
            yield ((start, node.end),)
            start = None


def _ends_statement(node: _SyntaxNode) -> bool:
    return node.kind in (";", "{") or node.kind.startswith("#")
