# `reid` at sizes that a laptop can sweep.
steps: 200
encoder: {model: resnet18.a1_in1k, pretrained: true}
tasks:
  people:
    type: embedding
    data: market1501
    size: [96, 48]
    batch: 32
