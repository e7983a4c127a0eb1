# How soon, and how hard, should identities be mined?
recipe: reid_small
overrides: {tasks.people.mining.schedule: smooth, every.validate: 120}
space:
  tasks.people.mining.step: {loguniform: [50, 800]}
  tasks.people.mining.ceil: {uniform: [1.2, 3]}
metric: val/people/map
trials: 4
scheduler: asha
