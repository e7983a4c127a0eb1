# `street` at sizes that a laptop can sweep: each step trains one task, sampled at random.
steps: 300
encoder: {model: resnet18.a1_in1k, pretrained: true}
tasks:
  road:
    type: segmentation
    data: kitti_road
    size: [64, 192]
    batch: 4
    head: fcn8s
    augment: {scale: [0.9, 1.2], shift: 0.05, brightness: 0.12, contrast: 0.25, saturation: 0, hue: 0}
  people:
    type: embedding
    data: market1501
    size: [64, 32]
    batch: 64
    pooling: average
selection: {policy: random}
every: {validate: 300}
