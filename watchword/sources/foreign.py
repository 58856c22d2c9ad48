"""The objects of other policy engines, which only `watchword import` reads."""

from collections.abc import Iterable

from policy.objects import Ref
from policy.readers.field import Field, FieldPath, quote, spell
from policy.readers.values import read_name
from watchword.sources.documents import Document
from watchword.sources.files import FileFinding
from watchword.sources.foreign_kinds import ISTIO_OPERATOR, ForeignKind, PolicyEngine, group_of, kind_of


class ForeignObject:
    """One object of another engine, as it was written. Reading its `root` records the problems that are met."""

    def __init__(self, kind: ForeignKind, file: str | None, document: Document, default_namespace: str) -> None:
        """`file` is None for an object that came from the API server."""
        self.engine = kind.engine
        self.root = Field(document.value)
        self.spec = self.root["spec"].mapping()
        self.metadata = self.root["metadata"].mapping()
        given = self.metadata["namespace"]
        namespace = read_name(given) if given.value not in (None, "") else default_namespace
        # The name reaches only messages, so any text will do. An IstioOperator needs none.
        name = self.metadata["name"]
        if kind is not ISTIO_OPERATOR:
            self.root["metadata"].required("metadata with a name")
            name.required("the object's name")
        self.ref = Ref(kind.kind, namespace if kind.namespaced else "", name.text())
        self.created = self.metadata["creationTimestamp"].text()  # RFC 3339 in UTC, or empty
        self._file, self._document = file, document

    def finding(self, path: FieldPath, message: str, *, warning: bool = True) -> FileFinding:
        """A finding about a field: at its file and line, or for a cluster's object, under its kind and name."""
        if self._file is None:
            return FileFinding(f"{self.ref.kind} {self.ref}", None, spell(path) or None, message, warning)
        return FileFinding(self._file, self._document.line_of(path), spell(path) or None, message, warning)

    def errors(self) -> list[FileFinding]:
        """The errors that reading has found so far."""
        found = (problem for problem in dict.fromkeys(self.root.problems) if not problem.warning)
        return [self.finding(problem.path, problem.message, warning=False) for problem in found]


def foreign_objects(documents: Iterable[tuple[str | None, Document]], default_namespace: str) -> list[ForeignObject]:
    """Read the documents for which `is_foreign` holds, sorted by name. An object that is given twice is kept once."""
    found: dict[tuple[ForeignKind, Ref], ForeignObject] = {}
    faulty = []
    for file, document in documents:
        kind = kind_of(document.value)
        if kind is None:
            continue
        new = ForeignObject(kind, file, document, default_namespace)
        _check_type(new.root, kind)
        old = new if new.root.failed else found.setdefault((kind, new.ref), new)
        if _meaning(old) != _meaning(new):
            first = old.finding((), "")
            place = f"{first.file}:{first.line}" if first.line else first.file
            new.metadata["name"].error(f"{kind.kind} {new.ref} is defined differently at {place}; rename or remove one")
        if new.root.failed:
            faulty.append(new)
    return [found[key] for key in sorted(found)] + faulty


def _meaning(found: ForeignObject) -> list[object]:
    """The fields that bear on what an object does. Servers and network sets are selected by their labels."""
    dry_run = found.metadata["annotations"]["istio.io/dry-run"]
    fields = (found.spec, found.root["specs"], found.root["data"], found.metadata["labels"], dry_run)
    return [field.value or None for field in fields]


def _check_type(root: Field, kind: ForeignKind) -> None:
    if root["kind"].value != kind.kind:
        root["kind"].error(f"is {quote(root['kind'].value)}; write {kind.kind}")
    if group_of(root["apiVersion"].text()) not in kind.groups:
        root["apiVersion"].error(f"is {quote(root['apiVersion'].value)}; write {kind.api_versions[0]}")
    # A misspelt or wrongly indented `spec` would leave an empty policy, which means something else.
    if kind.kind != "ConfigMap":
        of_cilium = ("specs", "description") if kind.engine is PolicyEngine.CILIUM else ()
        root.mapping("apiVersion", "kind", "metadata", "spec", "status", *of_cilium)
