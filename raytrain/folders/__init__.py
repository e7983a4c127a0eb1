"""Run, stage and sweep folders: their files, their lock and their writer."""
