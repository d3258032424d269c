"""The node types, one module each. To add one, subclass `base.Node` in a new module and list it in `registry`."""
