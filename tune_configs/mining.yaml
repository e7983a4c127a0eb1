# How soon, and how hard, should identities be mined?
recipe: reid_small
overrides: {tasks.people.mining.schedule: smooth, every.validate: 100}
space:
  tasks.people.mining.step: {loguniform: [25, 400]}
  tasks.people.mining.ceil: {uniform: [1.5, 4]}
metric: val/people/map
trials: 6
scheduler: asha
