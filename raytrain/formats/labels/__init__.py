"""What the formats of boxes and masks have in common."""
