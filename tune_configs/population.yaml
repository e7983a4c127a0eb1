# Learns the task weights and the mining ratio as schedules. best.yaml has them written in.
recipe: street_small
overrides:
  every.validate: 75
  # So long a step leaves the ratio at `base`, which the population then moves.
  tasks.people.mining: {schedule: smooth, step: 1000000}
space:
  selection.weights.people: {loguniform: [0.5, 8]}
  tasks.people.mining.base: {uniform: [1, 3]}
metric:
  mean: {val/road/max_f: 1, val/people/map: 1}
  relative_to: {val/road/max_f: 0.9, val/people/map: 0.15}
trials: 4
scheduler: pbt
