# Actions in UCF101 for a laptop: a frozen encoder, whose features are computed once.
epochs: 20
encoder: {model: resnet18.a1_in1k, pretrained: true}
freeze: encoder
tasks:
  actions: {type: video, data: ucf101, size: [120, 160], clip: 4, stride: 8, batch: 16, augment: false}
optimizer: {lr: 1.0e-3}
every: {validate: 20 passes}
