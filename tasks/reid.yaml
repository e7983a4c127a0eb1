# Person re-identification on Market-1501.
steps: 300
encoder: {model: resnet18.a1_in1k, pretrained: true}
tasks:
  people:
    type: embedding
    data: market1501
    size: [128, 64]
    batch: 64
optimizer: {lr: 1.2e-2}  # these pretrained weights are large, and move too slowly at the default learning rate
every: {validate: 300}
