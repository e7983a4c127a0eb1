# Re-identification with today's practice (Luo et al., 2019): a batch-norm neck, label smoothing, random erasing and a
# last stride of 1. For re-ranking: raytrain eval RUN tasks.people.rerank=true
steps: 1200
encoder: {model: resnet18.a1_in1k, pretrained: true, last_stride: 1}
tasks:
  people:
    type: embedding
    data: market1501
    size: [128, 64]
    batch: 64
    label_smoothing: 0.1
    augment: {erase: 0.3}
optimizer: {lr: 1.2e-2}  # these pretrained weights are large, and move too slowly at the default learning rate
every: {validate: 600}
