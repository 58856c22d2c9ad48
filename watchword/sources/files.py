"""Reads manifest files into Watchword's objects, and reports each problem with its file, line and field.

To build a cluster from a folder of manifests:

    from policy.cluster import Cluster
    from watchword.sources.files import Manifests, objects_of

    manifests = Manifests(["examples/shop"])
    for warning in manifests.warnings:
        print(warning)
    cluster = Cluster(objects_of(manifests.checked()))  # raises BadFilesError if any file has an error

A file may hold YAML documents, JSON values, or the lists that `kubectl get -o yaml` prints. To read a manifest that is
already a dict, use `read_manifest`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from policy.cluster import Cluster
from policy.events import Object
from policy.objects import EndpointSlice, Ref, Service
from policy.readers.controllers import Controller, is_controller, read_controller
from policy.readers.document import read_document
from policy.readers.endpoints import is_endpoints, is_mirrored, mirror
from policy.readers.field import Field, FieldPath, Problem, spell
from policy.rules import Policy, ties
from watchword.errors import WatchwordError, printable
from watchword.sources.documents import Document, parse
from watchword.sources.folders import FileSearch, is_kustomization, kustomization_warning
from watchword.sources.installation import Installation
from watchword.sources.neighbours import is_plainly_data, may_hold_manifests
from watchword.sources.refusals import refusals
from watchword.sources.text import UnreadableError, display_name, read_text
from watchword.sources.unread_kinds import left_out_message, name_of, why_left_out

_MAX_NAME = 320  # characters: more than any kind, or any API group with its version


class FileFinding(Struct, frozen=True):
    """An error or a warning about a manifest. As a string it reads `FILE:LINE: error: FIELD: MESSAGE`."""

    file: str  # for an object that came from the API server, its kind and name
    line: int | None  # from 1, or None if the finding has no line
    field: str | None  # such as spec.ingress[0].ports
    message: str
    warning: bool = False

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def __str__(self) -> str:
        parts = (self.place, "warning" if self.warning else "error", self.field, self.message)
        return printable(": ".join(part for part in parts if part))

    def fields(self) -> dict[str, object]:
        """As JSON output shows it."""
        return {"file": self.file, "line": self.line, "field": self.field, "message": self.message}


class BadFilesError(WatchwordError):
    """The manifests cannot be used. `errors` holds every error that was found, and not only the first."""

    def __init__(self, errors: list[FileFinding]) -> None:
        super().__init__("\n".join(map(str, errors)))
        self.errors = errors

    def lines(self) -> list[str]:
        return [str(error) for error in self.errors]


class Manifest(NamedTuple):
    """One manifest, both as Watchword understands it and as it was written."""

    object: Object | Controller  # a Controller is a Deployment, a Job or the like
    document: dict[str, Any]  # the decoded YAML or JSON


def read_manifest(
    value: object, default_namespace: str = "default"
) -> tuple[Object | Controller | None, list[Problem]]:
    """Read one decoded manifest. Returns its object and its problems, and does not raise for bad input.

    The object is None if the kind is not one that Watchword reads, or if the manifest is too bad to use. A policy with
    a bad rule is still returned, and that rule fails closed. So check the problems even if there is an object.
    """
    return (read_controller if is_controller(value) else read_document)(value, default_namespace)


class Manifests:
    """The manifests in some files and folders, all read when this is constructed.

    Bad input does not raise here, so that every problem can be reported at once. Look at `errors` and `warnings`, and
    get the manifests from `checked`. An object may appear more than once, provided that its definitions agree.

    Each of `paths` is a file, a folder (see `files_in`), or "-" for standard input. `default_namespace` is given to
    namespaced objects that name none. If `installation` is given, a TrustDomain that agents with those settings would
    refuse is an error. The documents for which `set_aside` holds are not read, but kept in `others` for the caller.

    `exclude` has glob patterns of files and folders to leave unread. With `skip_neighbours`, a folder may also hold
    Helm charts, and files that are no manifests. Whatever enforces policy must not set it: there, a damaged file has to
    be an error, since skipping it could drop a Deny.
    """

    def __init__(
        self,
        paths: Iterable[str],
        default_namespace: str = "default",
        installation: Installation | None = None,
        set_aside: Callable[[object], bool] | None = None,
        *,
        exclude: Sequence[str] = (),
        skip_neighbours: bool = False,
    ) -> None:
        self._exclude, self._skip_neighbours = exclude, skip_neighbours
        self.skipped_files: list[str] = []  # the neighbours, and what `exclude` matched
        self.others: list[tuple[str, Document]] = []  # each with the name of its file
        self._set_aside = set_aside
        self.files = 0  # how many files were read
        self.findings: list[FileFinding] = []  # the errors and the warnings
        self.left_out: list[FileFinding] = []  # the warnings that name something unread which could change an answer
        self.skipped = Counter[str]()  # the documents of kinds that Watchword does not read, by kind
        self._default_namespace = default_namespace
        self._blank_files: list[str] = []
        self._manifests: dict[Ref, Manifest] = {}
        self._locations: dict[Ref, tuple[str, Document]] = {}
        self._endpoints: list[tuple[str, Document]] = []
        self._unread = defaultdict[tuple[str, str], list[tuple[str, Document]]](list)  # by kind, and by the reason
        self._read_paths(list(dict.fromkeys(paths)))
        self._mirror_endpoints()
        self._name_unread_objects()
        policies = (found for found, _ in self._manifests.values() if isinstance(found, Policy))
        self.findings += (self.warning_at(*tie) for tie in tie_warnings(policies))
        if installation and any(ref.kind == "TrustDomain" for ref in self._manifests):
            self.add_refusals(installation.cluster_of(objects_of(self._manifests.values())))

    @property
    def errors(self) -> list[FileFinding]:
        """The findings that make `checked` raise."""
        return [finding for finding in self.findings if not finding.warning]

    @property
    def warnings(self) -> list[FileFinding]:
        """The findings that do not stop the manifests from being used."""
        return [finding for finding in self.findings if finding.warning]

    def __len__(self) -> int:
        return len(self._manifests)

    def checked(self) -> list[Manifest]:
        """Return the manifests in the order in which they were read. Raises BadFilesError if there is any error."""
        if self.errors:
            raise BadFilesError(self.errors)
        return list(self._manifests.values())

    def whole_state(self) -> list[Manifest]:
        """Like `checked`, but also raises WatchwordError if there is no object at all, or if any file is empty.

        Use this when the result replaces everything that is enforced. There, a failed pipe or a truncated file must not
        be taken to mean "no policy".
        """
        if not self.checked():
            raise WatchwordError("the manifests hold no object, so nothing was changed")
        if self._blank_files:
            message = "is empty, as after a failed write, so nothing was changed; fill it or remove it"
            raise BadFilesError([FileFinding(file, None, None, message) for file in self._blank_files])
        return self.checked()

    def add_refusals(self, cluster: Cluster) -> None:
        """Add an error for each TrustDomain in these files that `cluster` refuses."""
        for ref, path, message in refusals(cluster, self._manifests.values()):
            file, document = self._locations[ref]
            self._report(file, document.line_of(path), path, message)

    def warning_at(self, ref: Ref, path: FieldPath, message: str) -> FileFinding:
        """Make a warning that points at a field of one of these objects. It is not added to `findings`."""
        file, document = self._locations[ref]
        return FileFinding(file, document.line_of(path), spell(path) or None, message, warning=True)

    def _read_paths(self, paths: list[str]) -> None:
        for file in dict.fromkeys(file for path in paths for file in self._files_in(path)):
            # A file that the user has named is meant as a manifest.
            self._read_file(file, may_skip=self._skip_neighbours and file not in paths)
        if self.skipped_files and not (self.files or self.findings):
            self.findings += (FileFinding(path, None, None, "holds no manifest that is not excluded") for path in paths)

    def _files_in(self, path: str) -> list[str]:
        def unreadable(error: OSError) -> None:
            self.findings.append(FileFinding(error.filename, None, None, f"cannot be read: {error.strerror}"))

        search = FileSearch(path, unreadable, self._exclude, skip_charts=self._skip_neighbours)
        self.skipped_files += search.excluded
        for file, message in search.unrendered.items():
            self._leave_out(file, None, message)
        if not (search.files or search.excluded or (search.unrendered and self._skip_neighbours)):
            self.findings.append(FileFinding(path, None, None, "holds no .yaml, .yml or .json file"))
        return search.files

    def _read_file(self, path: str, *, may_skip: bool) -> None:
        file, start = display_name(path), len(self.findings)
        try:
            text = read_text(path)
            if self._skip_neighbours and is_kustomization(path):  # a shell's `*.yaml` has named it
                self._leave_out(file, None, kustomization_warning(path))
                return
            documents, syntax_error = _parse_until_error(text)
            if may_skip and self._skip_if_neighbour(file, text, None if syntax_error else documents):
                return
            if not text.strip():
                self._blank_files.append(file)
                self._leave_out(file, None, "is empty, as after a failed export")
            for document in documents:
                self._read(file, document)
            if syntax_error:
                raise syntax_error
        except UnreadableError as error:
            self.findings.append(FileFinding(file, error.line, None, str(error)))
        self.files += 1
        found = sorted(dict.fromkeys(self.findings[start:]), key=lambda finding: finding.line or 0)
        self.findings[start:] = [_suggest_exclude(finding) for finding in found] if may_skip else found

    def _skip_if_neighbour(self, file: str, text: str, documents: list[Document] | None) -> bool:
        if may_hold_manifests(text, documents):
            return False
        if is_plainly_data(documents):
            self.skipped_files.append(file)
        else:
            self._leave_out(file, None, "cannot be read as manifests, and is left out; mend it, or --exclude it")
        return True

    def _read(self, file: str, document: Document) -> None:
        items = _items(document)
        if items is not None:
            self._report_repeats(file, document, max_depth=1)
            for item in items:
                self._read(file, item)
            return
        if self._set_aside and self._set_aside(document.value):
            self._report_repeats(file, document, max_depth=None)
            self.others.append((file, document))
            return

        if is_endpoints(document.value):
            self._report_repeats(file, document, max_depth=None)
            self._endpoints.append((file, document))
            return

        found, problems = read_manifest(document.value, self._default_namespace)
        unrelated = found is None and all(problem.warning for problem in problems)
        if unrelated:
            self._skip(file, document, problems)
        else:
            self._report_problems(file, document, problems)
        # Even an unrelated document is checked for repeated top-level keys. Two objects with no `---` between them
        # look like one, and the second may be a policy.
        self._report_repeats(file, document, max_depth=1 if unrelated else None)
        if found and isinstance(document.value, dict):
            self._keep(file, document, Manifest(found, document.value))

    def _skip(self, file: str, document: Document, warnings: list[Problem]) -> None:
        kind, why = Field(document.value)["kind"].text()[:_MAX_NAME], why_left_out(document.value)
        self.skipped[kind] += 1
        if why:
            self._unread[kind, why].append((file, document))
        else:
            start = len(self.findings)
            self._report_problems(file, document, warnings)
            self.left_out += self.findings[start:]

    def _mirror_endpoints(self) -> None:
        """Turn Endpoints into slices, as a cluster does unless the Service has a selector. An export has both."""
        covered = {found.ref for found, _ in self._manifests.values() if isinstance(found, Service) and found.selector}
        for found, written in self._manifests.values():
            if isinstance(found, EndpointSlice) and is_mirrored(written):
                covered.add(found.service)
        for file, document in self._endpoints:
            slices, problems = mirror(document.value, self._default_namespace)
            self._report_problems(file, document, problems)
            for written in slices:
                made, _ = read_manifest(written)
                if isinstance(made, EndpointSlice) and made.service not in covered:
                    self._keep(file, document, Manifest(made, written))

    def _name_unread_objects(self) -> None:
        for (kind, why), documents in self._unread.items():
            names = [name_of(document.value) for _, document in documents]
            file, first = documents[0]
            self._leave_out(file, first.line, left_out_message(kind, names, why))
        for found, _ in self._manifests.values():
            source = found.template_of if isinstance(found, Controller) else None
            if source and source not in self._manifests:
                file, document = self._locations[found.ref]
                message = f"the pods of {found.ref.kind} {found.ref} are unknown without {source.kind} {source}; add it"
                self._leave_out(file, document.line_of(("spec", "workloadRef")), message)

    def _keep(self, file: str, document: Document, manifest: Manifest) -> None:
        ref = manifest.object.ref
        if self._manifests.setdefault(ref, manifest).object != manifest.object:
            other_file, other = self._locations[ref]
            message = f"{ref.kind} {ref} is defined differently at {other_file}:{other.line}; rename or remove one"
            self._report(file, document.line_of(("metadata", "name")), ("metadata", "name"), message)
        self._locations.setdefault(ref, (file, document))

    def _report_repeats(self, file: str, document: Document, max_depth: int | None) -> None:
        for path, line in document.repeated_keys():
            if max_depth is None or len(path) <= max_depth:
                advice = "write --- between two objects" if len(path) == 1 else "write it once"
                self._report(file, line, path, f"duplicate key, first at line {document.line_of(path)}; {advice}")

    def _report_problems(self, file: str, document: Document, problems: list[Problem]) -> None:
        for problem in problems:
            self._report(file, document.line_of(problem.path), problem.path, problem.message, problem.warning)

    def _leave_out(self, file: str, line: int | None, message: str) -> None:
        finding = FileFinding(file, line, None, message, warning=True)
        self.findings.append(finding)
        self.left_out.append(finding)

    def _report(self, file: str, line: int, path: FieldPath, message: str, warning: bool = False) -> None:
        # Shorten long keys first. Only their start is shown, and one may be in the path of thousands of findings.
        short = tuple(key[:_MAX_NAME] if isinstance(key, str) else key for key in path)
        self.findings.append(FileFinding(file, line, spell(short) or None, message, warning))


def files_in(path: str, unreadable: Callable[[OSError], None] | None = None) -> list[str]:
    """List the manifest files that a path stands for. See `FileSearch`."""
    return FileSearch(path, unreadable).files


def tie_warnings(policies: Iterable[Policy]) -> Iterator[tuple[Ref, FieldPath, str]]:
    """Yield a warning for each admin or baseline policy that has the same tier and priority as an earlier one."""
    for loser, winner in ties(policies).items():
        message = f"ties with {winner.kind} {winner}, which goes first by name; give each its own priority"
        yield loser, ("spec", "priority"), message


def _parse_until_error(text: str) -> tuple[list[Document], UnreadableError | None]:
    documents: list[Document] = []
    try:
        documents.extend(parse(text))
    except UnreadableError as error:
        return documents, error
    return documents, None


def _suggest_exclude(finding: FileFinding) -> FileFinding:
    if finding.field or "not a manifest" not in finding.message:
        return finding
    return replace(finding, message=f"{finding.message}, or --exclude the file")


def _items(document: Document) -> list[Document] | None:
    """The objects in an array, a List or a typed list such as PodList. None if the document is none of these."""
    value = document.value
    if isinstance(value, list):
        return [item for _, item in document.children() if item.value is not None]
    if not isinstance(value, dict):
        return None
    kind = value.get("kind")
    if not (isinstance(kind, str) and kind.endswith("List")):
        return None
    listed = document.child("items")
    if listed is None or not isinstance(listed.value, list | None):
        if kind == "List":
            raise UnreadableError("this List has no list of items; write items:", document.line)
        return None  # another project's kind may end in List too
    if max(len(kind), len(str(value.get("apiVersion")))) > _MAX_NAME:  # Each item would be read with a copy of it.
        raise UnreadableError(f"this list's kind or apiVersion is longer than {_MAX_NAME} characters", document.line)
    items = [item for _, item in listed.children() if item.value is not None]
    for item in items:
        if kind != "List" and isinstance(item.value, dict):  # the API server leaves these out of a typed list's items
            item.value.setdefault("apiVersion", value.get("apiVersion"))
            item.value.setdefault("kind", kind.removesuffix("List"))
    return items


def objects_of(manifests: Iterable[Manifest]) -> Iterator[Object]:
    """Yield the objects that a `Cluster` takes. Controllers are left out, because policy applies only to pods."""
    return (found for found, _ in manifests if not isinstance(found, Controller))
