# Classes, masks and boxes of the same generated images in one encoder pass, with labels missing. A fourth task has
# images of its own. Nothing is downloaded.
steps: 150
encoder: {model: resnet10t, options: {channels: [16, 32, 64, 128], stem_width: 16}}
inputs:
  camera: {size: [64, 64], batch: 32}
tasks:
  shape: {type: classification, input: camera, data: {format: shapes, samples: 600}}
  outline: {type: segmentation, input: camera, data: {format: shapes, samples: 300}}  # half have a mask
  boxes: {type: detection, input: camera, data: {format: shapes, samples: 400}, width: 32}
  lookalike:
    type: embedding
    data: {format: shapes, label: identity, samples: 900}
    size: [64, 64]
    batch: 32
optimizer: {lr: 5.0e-3}
every: {validate: 50}
