"""MultiNet's configuration files ("hypes") as recipes."""
