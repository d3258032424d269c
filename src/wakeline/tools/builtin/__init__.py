"""The built-in tools. To add one, write a module here and list the tool in `Toolkit.create_builtin_tools`."""
