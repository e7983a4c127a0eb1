"""One class per video, from one stream or several (LRCN: Donahue et al., 2015)."""
