# Local features for a laptop: LIFT with an L2-normalised descriptor, trained on each batch's hardest negative.
steps: 300
tasks:
  features:
    type: local_features
    data: photos
    size: [64, 64]
    batch: 64
    descriptor: l2net
    width: 16
    loss: hardest
optimizer: {lr: 3.0e-3}
schedule: {warmup: 0.05}
every: {validate: 100}
validation: {metric: val/features/error}
stages:
  - name: desc
    steps: 1200
    every.validate: 400
    optimizer.lr: 1.0e-2
    tasks.features: {subtask: desc, batch: 256, augment: {scale: [0.85, 1.18], shift: 0.05, rotate: 12}}
  - {name: ori, steps: 600, every.validate: 200, tasks.features: {subtask: ori, rotation: true}}
  - {name: kp, steps: 600, every.validate: 200, tasks.features.subtask: kp, optimizer.lr: 1.0e-4}
  - {name: joint, tasks.features.subtask: joint, optimizer.lr: 1.0e-4}
