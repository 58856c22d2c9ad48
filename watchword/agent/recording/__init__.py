"""The agent's side of the flow record: from a counted connection to the node's FlowReport.

    keys.py          says what the connections that are counted together have in common
    tally.py         adds them up within limits, and folds a scan's ports and addresses
    schedule.py      decides when the report is written, and which batches are in it
    open_flows.py    finds the connections that have stayed open, so that they do not look unused
    state_file.py    keeps all of that for the next agent
    destinations.py  says what a place for the report must do, and has the file that an agent with no cluster uses
    kubernetes.py    keeps the report in the API server
    recorder.py      runs the others

The first three do no I/O and read no clock.
"""
