"""The recipe: its schema, and how files and overrides become one."""
