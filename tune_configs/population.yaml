# Population-based training learns the task weights and the mining ratio as schedules. See best.yaml.
recipe: street_small
overrides:
  every.validate: 75
  # So large a `step` keeps the ratio at `base`, which PBT then mutates.
  tasks.people.mining: {schedule: smooth, step: 1000000}
space:
  selection.weights.people: {loguniform: [0.5, 8]}
  tasks.people.mining.base: {uniform: [1, 3]}
metric:
  mean: {val/road/max_f: 1, val/people/map: 1}
  relative_to: {val/road/max_f: 0.9, val/people/map: 0.15}
trials: 4
scheduler: pbt
