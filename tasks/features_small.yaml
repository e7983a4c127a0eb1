# Local features for a laptop: a detector in the manner of Key.Net, and an L2-normalised descriptor that is trained on
# each batch's hardest negative.
steps: 600
tasks:
  features:
    type: local_features
    data: photos
    size: [64, 64]
    batch: 256
    keypoint_networks: keynet
    descriptor: l2net
    width: 8
    loss: hardest
    equal_counts: true
    augment: {scale: [0.85, 1.18], shift: 0.03}
optimizer: {lr: 1.0e-2}
schedule: {warmup: 0.05}
every: {validate: 300}
validation: {metric: val/features/error}
stages:
  - {name: desc, tasks.features: {subtask: desc, augment: {rotate: 12}}}
  - {name: ori, steps: 300, optimizer.lr: 3.0e-3, tasks.features: {subtask: ori, batch: 64, rotation: true}}
  - {name: kp, tasks.features: {subtask: kp, batch: 32, rotation: true}}
  - {name: joint, optimizer.lr: 5.0e-3, tasks.features: {subtask: joint, finetune: ori+desc, rotation: true}}
