# SCNN (Pan et al., 2018) on CULane, at the settings of its TensorFlow version: 8 images on each of 4 GPUs.
steps: 90100
encoder: {model: scnn_vgg16, pretrained: true, options: {momentum: 0.001}}
tasks:
  lanes:
    type: lanes
    data: culane
    size: [288, 800]
    batch: 32
    micro_batch: 8
    neck: dilated
    width: 128
    upsample: bilinear
    points: 18
    augment: false
optimizer: {type: sgd, lr: 0.01, weight_decay: 0}
schedule: {decay: polynomial, warmup: 0, floor: 0.01}
every: {log: 100, validate: 10000, checkpoint: 1000}
keep_checkpoints: 5
