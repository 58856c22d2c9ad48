"""Finds the manifest files in a folder, and notices what would have to be rendered first.

Kustomize, Helm and the like are never run. A pull request's kustomization can fetch from anywhere, and its plugins can
run programs. So a warning gives the command, and the user decides whether to run it.
"""

import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath

from watchword.sources.text import STANDARD_INPUT

_SUFFIXES = (".yaml", ".yml", ".json")
_KUSTOMIZATIONS = ("kustomization.yaml", "kustomization.yml", "Kustomization")
_CHART = "Chart.yaml"
_TEMPLATE_SUFFIXES = (
    *(".jsonnet", ".cue"),
    *(suffix + template for suffix in _SUFFIXES for template in (".j2", ".tpl", ".tmpl", ".gotmpl", ".erb")),
)


class FileSearch:
    """The files that one path stands for. Anything but a folder stands for itself.

    A folder stands for the .yaml, .yml and .json files in it and below it, except hidden ones and kustomizations.
    Symbolic links are followed.

    `unreadable` is called for each folder that cannot be listed. `exclude` has glob patterns, which are matched against
    the end of each file's and folder's path. With `skip_charts`, a Helm chart's folder gives no files.
    """

    def __init__(
        self,
        path: str,
        unreadable: Callable[[OSError], None] | None = None,
        exclude: Sequence[str] = (),
        *,
        skip_charts: bool = False,
    ) -> None:
        self.files: list[str] = []
        self.excluded: list[str] = []
        self.unrendered: dict[str, str] = {}  # a warning for each kustomization, chart and template, by its file
        self._exclude = exclude
        if path != STANDARD_INPUT and os.path.isdir(path):  # noqa: PTH112 (Path would read "" as ".")
            self._walk(path, unreadable, skip_charts)
        elif path == STANDARD_INPUT or not self._excludes(path):
            self.files.append(path)

    def _walk(self, path: str, unreadable: Callable[[OSError], None] | None, skip_charts: bool) -> None:
        visited = set()
        for folder, folders, names in os.walk(path, onerror=unreadable, followlinks=True):
            visited.add(Path(folder).resolve())
            files = [Path(folder, name) for name in sorted(names) if _matters(name)]
            files = [file for file in files if not self._excludes(str(file))]
            chart = Path(folder, _CHART)
            if chart in files:
                advice = f"pipe in the output of: helm template {_argument(folder)}"
                self.unrendered[str(chart)] = f"this chart is not rendered, so its objects are left out; {advice}"
                if skip_charts:
                    folders.clear()
                    continue
            for file in files:
                self._add(file)
            below = (Path(folder, name) for name in sorted(folders) if not name.startswith("."))
            folders[:] = [
                each.name for each in below if each.resolve() not in visited and not self._excludes(str(each))
            ]

    def _add(self, file: Path) -> None:
        if file.name in _KUSTOMIZATIONS:
            self.unrendered[str(file)] = kustomization_warning(str(file))
        elif file.name.lower().endswith(_TEMPLATE_SUFFIXES):
            self.unrendered[str(file)] = "is a template, and is left out; render it, and pipe in the output"
        else:
            self.files.append(str(file))

    def _excludes(self, path: str) -> bool:
        is_excluded = any(PurePath(path).match(pattern) for pattern in self._exclude)
        if is_excluded:
            self.excluded.append(path)
        return is_excluded


def is_kustomization(path: str) -> bool:
    return PurePath(path).name in _KUSTOMIZATIONS


def kustomization_warning(file: str) -> str:
    advice = f"pipe in the output of: kubectl kustomize {_argument(str(PurePath(file).parent))}"
    return f"is not applied, so the files are read as they are written; {advice}"


def _matters(name: str) -> bool:
    is_known = name.lower().endswith((*_SUFFIXES, *_TEMPLATE_SUFFIXES)) or name in _KUSTOMIZATIONS
    return is_known and not name.startswith(".")


def _argument(folder: str) -> str:
    """A folder as a shell word. Without `./`, the tools could take it for an option, a URL or a remote chart."""
    path = str(PurePath(folder))
    return shlex.quote(path if path == "." or path.startswith(("/", "../")) else f"./{path}")
