# SCNN's message passing on a pretrained ResNet-18, for CULane.
epochs: 12
encoder: {model: resnet18.a1_in1k, pretrained: true}
tasks:
  lanes: {type: lanes, data: culane, size: [288, 800], batch: 16, width: 128}
optimizer: {lr: 1.0e-3, clip: 1}
schedule: {decay: polynomial, warmup: 500}
