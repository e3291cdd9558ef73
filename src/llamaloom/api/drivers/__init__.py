"""Runs a flow, sync or async, and manages what holds native memory."""
