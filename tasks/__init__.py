"""Prefect tasks: a thin wrapper around each step of a run, so that the UI can show it."""
