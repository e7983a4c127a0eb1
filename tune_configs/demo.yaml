# A first sweep, on generated images: how often should each of the demo's tasks be trained?
recipe: demo
overrides: {steps: 240, selection.policy: random, every.validate: 60}
space:
  selection.weights.outline: {loguniform: [0.25, 4]}
  selection.weights.lookalike: {loguniform: [0.25, 4]}
trials: 6
scheduler: asha
