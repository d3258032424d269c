"""Confined access to the files of a workspace, for the file tools and for permission checks."""
