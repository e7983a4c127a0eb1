# `reid` at sizes that a laptop can sweep.
steps: 240
encoder: {model: resnet18.a1_in1k, pretrained: true}
tasks:
  people:
    type: embedding
    data: market1501
    size: [64, 32]
    batch: 64
    pooling: average
