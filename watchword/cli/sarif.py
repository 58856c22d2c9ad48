"""The findings of `watchword check` in SARIF 2.1.0, as GitHub's code scanning takes them."""

import os
from collections.abc import Collection, Iterable
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

from watchword.errors import printable
from watchword.sources.files import FileFinding

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
# Each rule's level, its title, and what to do about it.
_RULES = {
    "invalid-manifest": ("error", "A manifest has an error", "Watchword uses none of the files until this is mended."),
    "left-out": (
        "warning",
        "Something was left out",
        "It was not read, and could change which connections are allowed.",
    ),
    "likely-mistake": (
        "warning",
        "A manifest may not do what was meant",
        "It is valid, and is applied as it is written.",
    ),
}


def sarif_log(findings: Iterable[FileFinding], left_out: Collection[FileFinding]) -> dict[str, object]:
    rules = [
        {
            "id": name,
            "shortDescription": {"text": title},
            "fullDescription": {"text": f"{title}. {advice}"},
            "help": {"text": advice},
            "defaultConfiguration": {"level": level},
        }
        for name, (level, title, advice) in _RULES.items()
    ]
    driver = {"name": "Watchword", "version": version("watchword"), "rules": rules}
    omitted = set(left_out)
    results = [_result(finding, is_left_out=finding in omitted) for finding in findings]
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [{"tool": {"driver": driver}, "results": results}]}


def _result(finding: FileFinding, *, is_left_out: bool) -> dict[str, object]:
    rule = "left-out" if is_left_out else "likely-mistake" if finding.warning else "invalid-manifest"
    text = printable(f"{finding.field}: {finding.message}" if finding.field else finding.message)
    # GitHub needs a file and a line for every result, even one about a whole file, or about an object in a cluster.
    location = {"artifactLocation": {"uri": _uri(finding.file)}, "region": {"startLine": finding.line or 1}}
    return {
        "ruleId": rule,
        "level": _RULES[rule][0],
        "message": {"text": _as_plain_text(text)},
        "locations": [{"physicalLocation": location}],
    }


def _as_plain_text(text: str) -> str:
    """SARIF reads `[text](target)` in a message as a link, and needs braces doubled, since `{0}` is a placeholder."""
    return text.replace("](", "] (").replace("{", "{{").replace("}", "}}")


def _uri(file: str) -> str:
    """A relative reference for a file in the working folder, which is taken to be the repository's root."""
    path = Path(os.path.normpath(Path.cwd() / file))
    if path.is_relative_to(Path.cwd()):
        return quote(os.fsencode(path.relative_to(Path.cwd())))
    return path.as_uri()
