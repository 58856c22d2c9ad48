"""All the agents together: what they report, what is wrong, and holding them to a quarantine."""
