"""Building the lasting flow record, and the Events of denials, from the nodes' reports. Start with recorder.py."""
