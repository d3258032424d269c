"""Workflows: their definitions, expressions, node types and scheduler, and the service that submits them."""
