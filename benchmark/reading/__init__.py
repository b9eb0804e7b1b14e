"""Finds runs in folders and on W&B, reads their events, and groups them by filter."""
