# Does skipping easy samples reach a score sooner? The trials without it are the baseline, and get their own best rate.
recipe: tiles_small
overrides: {validation.target: 0.22}
space:
  tasks.people.mining.skip_easy: {grid: [0, 0.9]}
  optimizer.lr: {grid: [1.0e-3, 3.0e-3]}
metric: seconds_to_target
concurrency: 1  # trials that share a machine slow one another
