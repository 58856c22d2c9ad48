"""Thin bindings to Linux networking. Nothing here knows of Watchword."""
