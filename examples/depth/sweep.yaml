# Searches the rate and how soon mining sets in.
recipe: recipe.yaml
trials: 4
space:
  optimizer.lr: {loguniform: [1.0e-3, 3.0e-2]}
  tasks.depth.mining.step: {choice: [100, 400]}
