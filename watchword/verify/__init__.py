"""Checking manifests against a table of expected verdicts, offline or with real packets."""
