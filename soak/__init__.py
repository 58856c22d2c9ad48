"""Checked traffic in a lab, under a seeded schedule of faults. docs/development.md has the method."""
