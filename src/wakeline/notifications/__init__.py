"""Outbound notifications to people."""
