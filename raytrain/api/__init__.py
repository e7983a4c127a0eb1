"""What each command does, as typed functions."""
