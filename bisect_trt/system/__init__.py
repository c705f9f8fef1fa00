"""How we use the host: its memory, scratch folders, files that the user names, size limits."""
