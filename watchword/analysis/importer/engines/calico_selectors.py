"""Parses Calico's selector language, such as `app == 'web' && !has(canary)`."""

import re
from collections.abc import Callable

from policy.readers.field import Field, quote
from watchword.analysis.importer.labels import Holder, LabelKey, LabelTests, has_label, label_passes, namespace_key
from watchword.analysis.importer.model import PodTest, all_of, always, any_of, negation

_MAX_NESTING = 50
_LABEL = r"[A-Za-z0-9_./-]+"
_END_OF_WORD = r"(?![A-Za-z0-9_./-])"
_STRING = r"""'[^']*'|"[^"]*\""""
_COMPARISONS: dict[str, Callable[[str, str], bool]] = {
    "contains": str.__contains__,
    r"starts\s*with": str.startswith,
    r"ends\s*with": str.endswith,
}
_NAME = "projectcalico.org/name"
# Calico gives a pod its Namespace's and its ServiceAccount's labels, under these prefixes.
NAMESPACE_PREFIX, ACCOUNT_PREFIX = "pcns.", "pcsa."
_NAMES = {
    "projectcalico.org/namespace": LabelKey(Holder.NAMESPACE_NAME),
    "projectcalico.org/serviceaccount": LabelKey(Holder.ACCOUNT_NAME),
    NAMESPACE_PREFIX + _NAME: LabelKey(Holder.NAMESPACE_NAME),
    ACCOUNT_PREFIX + _NAME: LabelKey(Holder.ACCOUNT_NAME),
    "projectcalico.org/orchestrator": LabelKey(Holder.ORCHESTRATOR),
}


class _SyntaxError(Exception):
    pass


def read_expression(field: Field, tests: LabelTests, prefix: str = "") -> PodTest:
    """An empty selector matches everything. `prefix` is for a selector of Namespaces or of ServiceAccounts."""
    parser = _Parser(field.text(), tests, prefix)
    try:
        return parser.whole()
    except _SyntaxError as error:
        field.error(f"is not a Calico selector: {error} is expected at {quote(parser.rest or 'its end')}")
        return always


def _key_of(label: str) -> LabelKey:
    if label in _NAMES:
        return _NAMES[label]
    if label.startswith(NAMESPACE_PREFIX):
        return namespace_key(label.removeprefix(NAMESPACE_PREFIX))
    if label.startswith(ACCOUNT_PREFIX):
        return LabelKey(Holder.ACCOUNT, label.removeprefix(ACCOUNT_PREFIX))
    return LabelKey(Holder.POD, label)


class _Parser:
    """A recursive descent, in which `!` binds tightest, then `&&`, and then `||`."""

    def __init__(self, text: str, tests: LabelTests, prefix: str) -> None:
        self.rest = text.strip()
        self._tests, self._prefix = tests, prefix

    def whole(self) -> PodTest:
        test = self._alternatives(0) if self.rest else always
        if self.rest:
            raise _SyntaxError("&& or ||")
        return test

    def _alternatives(self, depth: int) -> PodTest:
        alternatives = [[self._operation(depth)]]
        while operator := self._take(r"&&|\|\|"):
            if operator == "||":
                alternatives.append([])
            alternatives[-1].append(self._operation(depth))
        return any_of(map(all_of, alternatives))

    def _operation(self, depth: int) -> PodTest:
        is_negated = self._take(r"[!\s]*").count("!") % 2
        test = self._positive(depth)
        return negation(test) if is_negated else test

    def _positive(self, depth: int) -> PodTest:
        in_a_namespace = has_label(LabelKey(Holder.NAMESPACE_NAME))
        if self._take(r"all\(\s*\)"):
            return in_a_namespace if self._prefix == NAMESPACE_PREFIX else always
        if self._take(r"global\(\s*\)"):
            return negation(in_a_namespace)
        if self._take(r"has\("):
            test = has_label(self._key())
        elif self._take(r"\("):
            if depth == _MAX_NESTING:
                raise _SyntaxError("less nesting")
            test = self._alternatives(depth + 1)
        else:
            return self._comparison(self._key())
        self._expect(r"\)", "a closing bracket")
        return test

    def _comparison(self, key: LabelKey) -> PodTest:
        for word, holds in _COMPARISONS.items():
            if self._take(word + _END_OF_WORD):
                return self._compared(key, holds, self._string())
        operator = self._expect(rf"==|!=|(not\s*)?in{_END_OF_WORD}", "an operator such as ==")
        test = self._tests.is_in(key, self._set() if operator.endswith("in") else [self._string()])
        return test if operator in ("==", "in") else negation(test)

    def _compared(self, key: LabelKey, holds: Callable[[str, str], bool], text: str) -> PodTest:
        return label_passes(key, lambda value: holds(value, text))

    def _set(self) -> list[str]:
        self._expect(r"\{", "a set such as {'a', 'b'}")
        values = []
        while not self._take(r"\}"):
            values.append(self._string())
            if not self._take(",") and not self.rest.startswith("}"):
                raise _SyntaxError("a comma or a closing brace")
        return values

    def _key(self) -> LabelKey:
        return _key_of(self._prefix + self._expect(_LABEL, "a label"))

    def _string(self) -> str:
        return self._expect(_STRING, "a value in quotes")[1:-1]

    def _expect(self, pattern: str, description: str) -> str:
        taken = self._take(pattern)
        if not taken:
            raise _SyntaxError(description)
        return taken

    def _take(self, pattern: str) -> str:
        found = re.match(pattern, self.rest)
        if found:
            self.rest = self.rest[found.end() :].lstrip()
        return found[0] if found else ""
