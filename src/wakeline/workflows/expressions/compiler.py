"""Checks a template against the supported subset of Jinja, and rewrites it for `engine`.

Each variable becomes a numbered path. That reveals the template's dependencies, makes an undefined name an error
wherever it occurs, and lets every read be charged.
"""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from wakeline.workflows.expressions.comparisons import COMPARISON_OPERATORS
from wakeline.workflows.expressions.engine import FILTER_NAMES, GUARD_BY_FILTER, TEST_NAMES, check_syntax
from wakeline.workflows.expressions.metering import ExpressionError, ValuePath
from wakeline.workflows.hints import describe_unknown_name

# MiniJinja compiles chains of operators and of `elif` by recursion, and a long one would overflow the stack.
MAX_TOKENS = 400
MAX_STATEMENTS = 200

# Before Python 3.11.5, a possessive group whose last try fails midway loses its position, unless it ends in `|(?!)`.
_STRING = r""""(?:[^"\\]|\\.|(?!))*+"|'(?:[^'\\]|\\.|(?!))*+'"""
_NUMBER = r"\d(?:\w|\.\d|(?<=e)[-+]|(?!))*+"
_NAME = r"[^\W\d]\w*+"
_KEY = re.compile(rf"""\.({_NAME})|\.(\d{{1,9}})\b|\[(-?\d{{1,9}})\]|\["([^"\\]*)"\]|\['([^'\\]*)'\]""")
_TOKEN = re.compile(rf"\s*+({_STRING}|(?:\.\s*+)?{_NAME}|{_NUMBER}|\*\*|//|[=!<>]=|\S)", re.DOTALL)
_OPENING = re.compile(r"\{([{%])([-+]?)")
_CLOSING = {"{": re.compile(r"\s*+([-+]?)\}\}"), "%": re.compile(r"\s*+([-+]?)%\}")}
_END_RAW = re.compile(r"\{%[-+]?\s*endraw\s*[-+]?%\}")
_OPERATORS = {"+", "-", "*", "/", "//", "%", "**", "~", "==", "!=", "<", ">", "<=", ">=", ",", ":"}
_OPERATORS |= {"and", "or", "not", "in", "if", "else", "is"}
_CONSTANTS = {"true", "false", "none", "True", "False", "None"}
_LOOP_KEYS = ("index", "index0", "revindex", "first", "last", "length")
_DEFINED_TESTS = ("defined", "undefined")
# The filters, with their first arguments, that handle undefined items.
_UNDEFINED_HANDLERS = {"map": ("default", "d"), "select": _DEFINED_TESTS, "reject": _DEFINED_TESTS}
# A list that is multiplied costs no fuel, and ~ would write data in Python's notation.
_OPERAND_GUARDS = {"*": "|_factor", "~": "|_format_argument"}
# MiniJinja turns an undefined value in a list into null, so whatever can produce one is checked immediately.
_REQUIRE_DEFINED_FILTER = "|default(_nothing)|_defined"
_REQUIRE_DEFINED_ITEMS_FILTER = '|map("default", _nothing)|map("_defined")'
_METER_ITEMS_FILTER = '|map("_charged")'
_SELECTOR_FILTERS = ("first", "last", "min", "max")
_OPENING_BRACKETS, _CLOSING_BRACKETS = ("(", "[", "{"), (")", "]", "}")
# These bind more loosely than a comparison does.
_LOW_PRECEDENCE = ("and", "or", "not", "if", "else", ",", ":", "=")

Token = str | ValuePath


class Tag(NamedTuple):
    """A `{{ }}` or `{% %}` tag, whose `kind` is `{` or `%`. `left` and `right` are its whitespace control marks."""

    kind: str
    left: str
    tokens: list[Token]
    right: str

    @property
    def path(self) -> ValuePath | None:
        """The path, if the tag prints just that."""
        token = self.tokens[0]
        return token if self.kind == "{" and len(self.tokens) == 1 and isinstance(token, ValuePath) else None


def split_template(source: str) -> Iterator[str | Tag]:
    """Yields the literal text and the tags of `source`. A `raw` block is literal text."""
    offset = 0
    while opening := _OPENING.search(source, offset):
        if opening.start() > offset:
            yield source[offset : opening.start()]
        tag, offset = _parse_tag(source, opening)
        if tag.kind == "%" and tag.tokens == [ValuePath(("raw",))]:
            if not (end := _END_RAW.search(source, offset)):
                raise ExpressionError("{% raw %} has no {% endraw %}")
            yield source[offset : end.start()]
            offset = end.end()
        else:
            yield tag
    if offset < len(source):
        yield source[offset:]


def _parse_tag(source: str, opening: re.Match[str]) -> tuple[Tag, int]:
    """Returns the tag that starts at `opening`, and the offset after it."""
    tokens: list[Token] = []
    offset, depth, closing_pattern = opening.end(), 0, _CLOSING[opening[1]]
    while depth or not (closing := closing_pattern.match(source, offset)):
        match = _TOKEN.match(source, offset)
        if not match or depth < 0 or match[1] in ("'", '"'):
            hint = "to write it as text, put it between {% raw %} and {% endraw %}"
            raise ExpressionError(f"a {opening[0][:2]} is not closed, or a quote or bracket in it is not; {hint}")
        if len(tokens) == MAX_TOKENS:
            raise ExpressionError(f"an expression is over the limit of {MAX_TOKENS} tokens; split it over nodes")
        word, offset = match[1], match.end()
        is_keyword = word in _OPERATORS or word in _CONSTANTS
        if word.isidentifier() and not is_keyword and not _expects_filter_or_test(tokens):
            keys: list[str | int] = [word]
            while key := _KEY.match(source, offset):
                part = key[key.lastindex or 0]
                keys.append(int(part) if key.lastindex in (2, 3) else part)
                offset = key.end()
            tokens.append(ValuePath(tuple(keys)))
        else:
            depth += (word in _OPENING_BRACKETS) - (word in _CLOSING_BRACKETS)
            tokens.append(word)
    if not tokens:
        raise ExpressionError("an expression is empty")
    return Tag(opening[1], opening[2], tokens, closing[1]), closing.end()


def _expects_filter_or_test(before: list[Token]) -> bool:
    return before[-1:] in (["|"], ["is"]) or before[-2:] == ["is", "not"]


def _handles_undefined(after: list[Token]) -> bool:
    words = [word for word in after if word != "not"][:2]
    return words in (["|", "default"], ["|", "d"], ["is", "defined"], ["is", "undefined"])


def _is_key(token: Token) -> bool:
    return isinstance(token, str) and token.startswith(".")


def _choose_map_guard(arguments: list[Token]) -> str:
    """Returns the guard for the result of `map`, which with some filters repeats one large value many times."""
    if arguments[:2] == [ValuePath(("attribute",)), "="]:
        return _REQUIRE_DEFINED_ITEMS_FILTER
    is_quoted = arguments[1:2] in ([","], [")"]) and str(arguments[0])[0] in "'\""
    if not is_quoted or (name := _strip_quotes(arguments[0])) not in FILTER_NAMES or name == "map":
        raise ExpressionError('map takes attribute="KEY", or the name of another filter in quotes')
    return _METER_ITEMS_FILTER if name in _UNDEFINED_HANDLERS["map"] else _REQUIRE_DEFINED_ITEMS_FILTER


def _needs_guard(guard: str, after: list[Token]) -> bool:
    """Whether `guard` is needed. A value may be undefined before a `default` or a test, and a lookup fails itself."""
    if guard == _REQUIRE_DEFINED_ITEMS_FILTER:
        is_call = len(after) > 3 and after[0] == "|" and after[2] == "("
        return not (is_call and _strip_quotes(after[3]) in _UNDEFINED_HANDLERS.get(str(after[1]), ()))
    has_lookup = bool(after) and (after[0] in ("[", "(") or _is_key(after[0]))
    return guard == _METER_ITEMS_FILTER or not (has_lookup or _handles_undefined(after))


def _strip_quotes(token: Token) -> str:
    return str(token).strip("'\"")


class CompiledTemplate:
    """The MiniJinja `code` for `parts`, which is a template if `is_text`, and otherwise one expression.

    `paths` lists all paths that the code reads, and `free_paths` those that do not start at a `for` variable. With
    `is_url`, each value after the first part is percent-encoded.
    """

    def __init__(self, parts: list[str | Tag], *, is_text: bool, is_url: bool) -> None:
        self.paths: list[ValuePath] = []
        self.free_paths: list[ValuePath] = []
        self._locals: list[list[str]] = []
        if sum(isinstance(part, Tag) and part.kind == "%" for part in parts) > MAX_STATEMENTS:
            raise ExpressionError(f"a text is over the limit of {MAX_STATEMENTS} {{% %}} tags")
        if is_text:
            self.code = "".join(self._compile_part(part, is_url and index > 0) for index, part in enumerate(parts))
            check_syntax(self.code)
        else:
            assert isinstance(parts[0], Tag)
            self.code = f"({self._compile_expression(parts[0].tokens)})|default(_nothing)"
            check_syntax(f"{{{{ {self.code} }}}}")
        has_branches = any(isinstance(part, Tag) and "if" in part.tokens for part in parts)
        if has_branches and any(path.optional and path.keys[0] == "nodes" for path in self.free_paths):
            # The branch that is taken decides which nodes are read, so none of them is required beforehand.
            self.free_paths = [ValuePath(path.keys, optional=True) for path in self.free_paths]

    def _compile_part(self, part: str | Tag, in_url: bool) -> str:
        if isinstance(part, str):
            return part.replace("{", '{{ "{" }}')
        if part.kind == "%":
            return f"{{%{part.left} {self._compile_statement(part.tokens)} {part.right}%}}"
        is_quoted = in_url and part.tokens[-2:] not in (["|", "safe"], ["|", "urlencode"])
        expression = self._compile_expression(part.tokens, is_printed=True)
        value = f"({expression})|default(_nothing)|{'_url_quoted' if is_quoted else 'string'}"
        return f"{{{{{part.left} {value} {part.right}}}}}"

    def _compile_statement(self, tokens: list[Token]) -> str:
        word, *remaining = tokens
        word = word.keys[0] if isinstance(word, ValuePath) else word
        if word in ("if", "elif"):
            return f"{word} ({self._compile_expression(remaining)})|_condition"
        if word in ("else", "endif", "endfor") and not remaining:
            if word == "endfor" and self._locals:
                self._locals.pop()
            return str(word)
        if word != "for" or "in" not in remaining:
            raise ExpressionError("{% %} takes if, elif, else, for NAME in LIST, and raw; use a set node for the rest")
        names = [name.keys[0] for name in remaining[: remaining.index("in")] if isinstance(name, ValuePath)]
        remaining = remaining[remaining.index("in") + 1 :]
        filter_index = remaining.index("if") if "if" in remaining and "else" not in remaining else len(remaining)
        items = f"({self._compile_expression(remaining[:filter_index])})|_items('for')"
        self._locals.append(names)
        variables = ", ".join(f"v_{name}" for name in names)
        return f"for {variables} in {items} {self._compile_expression(remaining[filter_index:])}"

    def _compile_expression(self, tokens: list[Token], *, is_printed: bool = False) -> str:
        if tokens[1:].count("if") > tokens.count("else"):
            raise ExpressionError("`A if B` needs an `else`")
        code: list[str] = []
        # For each open bracket: the guard for the current operand, and the guard that follows the closing bracket.
        operand_guards, bracket_guards = [""], [""]
        # The index of a filter that handles undefined items. A guard before it would turn them into null.
        handler_index = None
        for index, token in enumerate(tokens):
            before, after = tokens[max(index - 2, 0) : index], tokens[index + 1 : index + 5]
            if isinstance(token, ValuePath):
                name = self._compile_name(token, after, is_whole_tag=is_printed and len(tokens) == 1, before=before)
                is_sliced = after[:1] == ["["] and ":" in takewhile(lambda word: word != "]", tokens[index + 1 :])
                code.append(f"({name}|_items('a slice'))" if is_sliced else name)
                continue
            self._check_word(token, before)
            if before[-1:] == ["|"] and index != handler_index:
                code.append(self._compile_guard(token, tokens[index + 2 :] if after[:1] == ["("] else []))
            follows_operand = bool(before) and before[-1] not in _OPERATORS and before[-1] not in _OPENING_BRACKETS
            if token in _OPENING_BRACKETS:
                operand_guards.append("")
                selects_item = follows_operand and (token == "[" or before[-1] in _SELECTOR_FILTERS)
                is_map = before == ["|", "map"]
                bracket_guards.append(
                    _REQUIRE_DEFINED_FILTER if selects_item else _choose_map_guard(after) if is_map else ""
                )
            elif token in _CLOSING_BRACKETS and len(operand_guards) > 1:
                code.append(operand_guards.pop())
                guard = bracket_guards.pop()
                if _needs_guard(guard, after):
                    token += guard
                elif guard == _REQUIRE_DEFINED_ITEMS_FILTER:
                    handler_index = index + 2
            elif token in _OPERATORS and token != "is" and follows_operand:
                code += [operand_guards[-1], _OPERAND_GUARDS.get(token, "")]
                operand_guards[-1] = code[-1]
            elif _is_key(token) or (token in _SELECTOR_FILTERS and before[-1:] == ["|"]):
                token += _REQUIRE_DEFINED_FILTER if _needs_guard(_REQUIRE_DEFINED_FILTER, after) else ""
            code.append(token)
        return _insert_operator_guards(filter(None, [*code, operand_guards[0]]))

    def _compile_guard(self, name: str, arguments: list[Token]) -> str:
        """Returns the guards that precede the filter `name`. `arguments` extends past the end of its call."""
        if name == "map" and arguments and (mapped_filter := _strip_quotes(arguments[0])) in GUARD_BY_FILTER:
            guard, guard_arguments = self._get_guard_call(mapped_filter, arguments[2:])
            return f"_items('map')|map('{guard}', {guard_arguments})|"
        return "{}({})|".format(*self._get_guard_call(name, arguments)) if name in GUARD_BY_FILTER else ""

    def _get_guard_call(self, name: str, arguments: list[Token]) -> tuple[str, str]:
        """Returns the name and the arguments of the guard for the filter `name`."""
        if GUARD_BY_FILTER[name] != "_attribute":
            return GUARD_BY_FILTER[name], repr(name)
        if arguments[1:2] not in ([","], [")"]):
            raise ExpressionError(f"{name} takes first a key in quotes, or a name that holds one")
        key, separator, *remaining = arguments
        if separator == "," and remaining and str(remaining[0])[1:-1] in _DEFINED_TESTS:
            return "_items", repr(name)
        return "_attribute", f"{name!r}, {self._compile_expression([key])}"

    def _check_word(self, word: str, before: list[Token]) -> None:
        if word == "(" and before and _is_key(before[-1]):
            raise ExpressionError(f"there are no methods; use a filter, as in `x | {before[-1][1:]}`")
        if word in ("*", "**") and before[-1:] in (["("], [","]):
            raise ExpressionError("arguments cannot be unpacked; write them out")
        if before[-1:] == ["|"] and word not in FILTER_NAMES:
            raise ExpressionError(describe_unknown_name("filter", word, FILTER_NAMES))
        if (before[-1:] == ["is"] or before == ["is", "not"]) and word != "not" and word not in TEST_NAMES:
            raise ExpressionError(describe_unknown_name("test", word, TEST_NAMES))

    def _compile_name(self, path: ValuePath, after: list[Token], *, is_whole_tag: bool, before: list[Token]) -> str:
        root, *keys = path.keys
        if after[:1] == ["="] and not keys:
            if root == "default":
                raise ExpressionError('write `| map("default", VALUE)` instead of `default=`')
            return str(root)
        if after[:1] == ["("]:
            if keys:
                raise ExpressionError(f"there are no methods; use a filter, as in `x | {keys[-1]}`")
            if root != "range":
                raise ExpressionError(describe_unknown_name("function", root, ["range"]))
            return "range"
        if root == "loop" and self._locals and len(keys) == 1 and keys[0] in _LOOP_KEYS:
            return f"loop.{keys[0]}"
        # In `nodes.a.text | default(nodes.b.text)` one of the two is expected to be skipped.
        is_fallback = root == "nodes" and before == ["default", "("] and after[:1] == [")"]
        self.paths.append(ValuePath(path.keys, is_fallback or _handles_undefined(after)))
        if any(root in names for names in self._locals):
            return f'_local(_, "{root}", v_{root}).p{len(self.paths) - 1}'
        if root == "secrets" and not is_whole_tag:
            raise ExpressionError("a secret stands alone, as {{ secrets.NAME }}: once changed, it could not be masked")
        self.free_paths.append(self.paths[-1])
        return f"_.p{len(self.paths) - 1}"


def _insert_operator_guards(tokens: Iterator[str]) -> str:
    """Returns code in which `comparisons` checks each comparison, sum and condition.

    It consumes `tokens`, which may end in filters, up to the bracket that closes this level.
    """
    output = [""]
    # Operands, alternating with comparison operators.
    chain: list[list[str]] = [[]]

    def end_chain(next_token: str) -> None:
        code = _compile_chain(chain)
        is_condition = code and (output[-1] in ("if", "not", "and") or next_token == "and")
        output.extend([f"({code})|_condition" if is_condition else code, next_token])
        chain[:] = [[]]

    for token in tokens:
        operand = chain[-1]
        if token in _OPENING_BRACKETS:
            # An object literal that is indexed must have text keys, like any other object.
            if token == "[" and operand and operand[-1].startswith("{"):
                operand[-1] = f"({operand[-1]}|_charged)"
            operand.append(token + _insert_operator_guards(tokens))
        elif token.startswith(_CLOSING_BRACKETS):
            end_chain(token)
            return " ".join(output)
        elif operand[-1:] == ["is"] or operand[-2:] == ["is", "not"]:
            operand.append(token)
        elif token in COMPARISON_OPERATORS or (token == "not" and operand):
            chain += [[repr(f"not {next(tokens, '')}" if token == "not" else token)], []]
        elif token in _LOW_PRECEDENCE:
            end_chain(token)
        else:
            operand.append(token)
    end_chain("")
    return " ".join(output)


def _compile_chain(chain: list[list[str]]) -> str:
    parts = [f"({' '.join(part)})|_sum" if "+" in part else " ".join(part) for part in chain]
    if len(parts) == 1:
        return parts[0]
    if not all(parts) or any(symbol.strip("'") not in COMPARISON_OPERATORS for symbol in parts[1::2]):
        raise ExpressionError("syntax error: a comparison needs an operator, and a value on each side of it")
    return f"_compare({', '.join(parts)})"
