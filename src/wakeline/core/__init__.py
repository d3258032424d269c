"""Plain types and asyncio helpers that every package may import. They use no file, network or database."""
