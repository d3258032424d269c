"""The `{{ expression }}` language: a checked subset of Jinja that runs in MiniJinja. `fields` is the entry point."""
