"""Renders the matrix as one self-contained HTML page. Its scripts and style sheet are in assets/."""

import base64
import hashlib
import json
import operator
import re
from collections.abc import Sequence
from functools import reduce
from importlib.resources import files
from pathlib import Path
from string import Template

from xstatic.pkg import dagre

from policy.flow import Direction
from watchword.analysis.matrix.connections import PairDecision
from watchword.analysis.matrix.ends import MatrixEnd
from watchword.analysis.matrix.grid import Block, PairResult, PortResult, regroup
from watchword.analysis.matrix.report import spell_ports
from watchword.analysis.matrix.usage import RecordedUse
from watchword.errors import printable

_ASSETS = files("watchword.analysis.matrix") / "assets"
_SCRIPTS = ("dom.js", "model.js", "layout.js", "graph.js", "panel.js", "main.js")  # each builds on those before it


def render_page(
    ends: Sequence[MatrixEnd],
    links: Sequence[Block[PairResult[PairDecision]]],
    notes: Sequence[str],
    usage: RecordedUse | None = None,
    use_notes: Sequence[str] = ("what is in use is not known",),
) -> str:
    """The page for the blocks in `links`.

    `notes` go in its header, to say what it leaves out or assumes. `use_notes` say for which period `usage` holds.
    """
    style, script, library = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS)), _layout_library()
    fields = _data(ends, links, usage) | {"notes": notes, "useNotes": [printable(note) for note in use_notes]}
    # Escape every "<", so that a name that contains "</script>" cannot end the element that holds the data.
    data = json.dumps(fields, separators=(",", ":")).replace("<", "\\u003c")
    return Template(_asset("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        library=library,
        library_hash=_hash(library),
        data=data,
    )


def _data(
    ends: Sequence[MatrixEnd], results: Sequence[Block[PairResult[PairDecision]]], usage: RecordedUse | None
) -> dict[str, object]:
    """What model.js reads. Ends that have no connection are included.

    Each end and each port result is in many blocks, so it is listed once, and blocks refer to it by its index.
    """
    blocks = regroup(results, lambda pair_result: [pair_result])
    end_index: dict[object, int] = {end: index for index, end in enumerate(ends)}
    distinct = dict.fromkeys(part for block in blocks for part in block.value)
    result_index = {part: index for index, part in enumerate(distinct)}

    def use_of(block: Block[PairResult[PairDecision]], usage: RecordedUse) -> dict[str, object]:
        ports = reduce(operator.or_, (part.ports for part in block.value))
        return {
            "portCount": sum(span.last - span.first + 1 for span in ports.ranges()),
            "used": [
                use.fields()
                | {
                    "from": end_index[use.source],
                    "to": end_index[use.destination],
                    "portResult": next(result_index[part] for part in block.value if use.is_in(part.ports)),
                }
                for use in usage.between(block.sources, block.destinations, ports)
            ],
        }

    return {
        "ends": [_printable(end.fields()) | {"replicated": end.replicated} | _recorded(end, usage) for end in ends],
        "portResults": [_port_result(part) for part in result_index],
        "blocks": [
            {
                "from": sorted(end_index[end] for end in sources),
                "to": sorted(end_index[end] for end in destinations),
                "ports": str(reduce(operator.or_, (part.ports for part in pair_result))),
                "portResults": [result_index[part] for part in pair_result],
                **(use_of(Block(sources, destinations, pair_result), usage) if usage else {}),
            }
            for sources, destinations, pair_result in blocks
        ],
    }


def _recorded(end: MatrixEnd, usage: RecordedUse | None) -> dict[str, object]:
    """How much of this end's traffic the record has."""
    if usage is None:
        return {}
    return {
        "ingressRecorded": usage.has_all(end, Direction.INGRESS),
        "egressRecorded": usage.has_all(end, Direction.EGRESS),
        "namesAllServers": usage.names_all_servers(end),
    }


def _port_result(result: PortResult[PairDecision]) -> dict[str, object]:
    return _printable(result.about.fields()) | {"ports": spell_ports(result.ports, result.version)}


def _printable(fields: dict[str, object]) -> dict[str, object]:
    """Spell out characters that reverse or hide text. They would mislead on a page, as in a terminal."""
    return {
        key: _printable(value) if isinstance(value, dict) else printable(value) if isinstance(value, str) else value
        for key, value in fields.items()
    }


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _layout_library() -> str:
    """The JavaScript library dagre, with the licences of all its parts. Its minified file has lost those."""
    folder = Path(dagre.BASE_DIR)
    comments = re.findall(r"^/\*.*?\*/", (folder / "dagre.js").read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    licences = [comment for comment in comments if "Copyright" in comment]
    return "\n".join((*licences, (folder / "dagre.min.js").read_text(encoding="utf-8")))


def _hash(text: str) -> str:
    """The hash by which the page's Content-Security-Policy allows one inline script or style sheet."""
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
