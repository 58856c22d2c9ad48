"""Looking for the streams' marker in every packet that crosses a node."""

from contextlib import closing

import trio

from soak.ledger import Finding, Ledger
from soak.stream import MARKER
from watchword.lab.client import Lab
from watchword.verify.wire import Tap

LOOK_INTERVAL = 0.1


async def watch_wire(lab: Lab, node: str, ledger: Ledger, task_status: trio.TaskStatus[None]) -> None:
    with closing(Tap(lab, node)) as tap:
        task_status.started()
        while True:
            await trio.sleep(LOOK_INTERVAL)
            for packet in tap.packets():
                ledger.work["packets searched"] += 1
                if MARKER in packet.payload:
                    ledger.find(Finding.PLAINTEXT, f"on {node}, {packet.source} -> {packet.destination}")
            if missed := tap.missed():
                ledger.find(Finding.UNSEEN, f"{missed} on {node}", missed)
