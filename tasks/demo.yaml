# Three tasks on one small encoder, on generated images. Nothing is downloaded.
steps: 150
encoder: {model: resnet10t, options: {channels: [16, 32, 64, 128], stem_width: 16}}
tasks:
  shape:
    type: classification
    data: {format: shapes}
    size: [64, 64]
    batch: 32
  outline:
    type: segmentation
    data: {format: shapes, split_seed: 1}
    size: [64, 64]
    batch: 16
  lookalike:
    type: embedding
    data: {format: shapes, label: identity, samples: 900}
    size: [64, 64]
    batch: 32
optimizer: {lr: 5.0e-3}
every: {validate: 50}
