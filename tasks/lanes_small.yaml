# Lanes for a laptop, on generated road scenes. Nothing is downloaded.
steps: 1000
encoder: {model: resnet10t, options: {channels: [16, 32, 48, 64], stem_width: 16}}
tasks:
  lanes: {type: lanes, data: {format: road_scenes}, size: [104, 288], batch: 12, width: 32, dropout: 0}
optimizer: {lr: 8.0e-3, clip: 1}
every: {validate: 250}
