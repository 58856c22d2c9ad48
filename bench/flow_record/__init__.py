"""What the flow record costs a real API server, with a real issuer and simulated agents."""

from bench.flow_record.report import table
from bench.flow_record.scenarios import measure

__all__ = ["measure", "table"]
