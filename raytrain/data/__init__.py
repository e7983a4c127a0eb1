"""From sample tables to batches on the device."""
