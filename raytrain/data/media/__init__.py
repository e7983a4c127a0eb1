"""Video files, 16-bit images and transparency."""
