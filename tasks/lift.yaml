# LIFT (Yi et al., 2016) at the settings of its TensorFlow version. That trains until it is stopped; here, each stage
# ends when its validation error has not fallen for 20,000 steps.
steps: 100000000
tasks:
  features:
    type: local_features
    data: photos
    size: [128, 128]
    batch: 128
    descriptor: lift
    loss: triplet
    weight: 128  # the original sums the loss over the batch
    stored_angle: upright
optimizer: {type: adam, lr: 1.0e-3}
schedule: {decay: constant, warmup: 0}
every: {log: 100, validate: 1000}
validation: {metric: val/features/error, patience: 20}
stages:
  - {name: desc, tasks.features.subtask: desc}
  - {name: ori, tasks.features.subtask: ori}
  - {name: kp, tasks.features.subtask: kp}
  - {name: joint, tasks.features.subtask: joint}
