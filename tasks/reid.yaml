# Person re-identification on Market-1501.
steps: 600
encoder: {model: resnet18.a1_in1k, pretrained: true}
tasks:
  people:
    type: embedding
    data: market1501
    size: [128, 64]
    batch: 64
