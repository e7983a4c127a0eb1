# How often should each task be trained, and how much should the road's loss count?
recipe: street_small
space:
  selection.weights.people: {loguniform: [0.5, 8]}
  tasks.road.weight: {loguniform: [0.5, 8]}
metric:
  mean: {val/road/max_f: 1, val/people/map: 1}
  # The single-task baselines, so that the metric with the smaller scale is not sacrificed.
  relative_to: {val/road/max_f: 0.9, val/people/map: 0.15}
trials: 6
search: optuna
