"""Lane markings as polylines, by SCNN (Pan et al., 2018)."""
