"""Masks secrets and truncates payloads before events, errors and logs are stored or sent.

`redactor` is the entry point. It runs the `*_rules` modules through `scanner`, and JSON data through `structured`.
"""
