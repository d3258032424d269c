"""Parses and validates workflow definitions and their inputs."""
