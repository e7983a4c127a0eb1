# Actions in UCF101, with the encoder trained too.
epochs: 4
encoder: {model: resnet18.a1_in1k, pretrained: true}
tasks:
  actions: {type: video, data: ucf101, size: [120, 160], clip: 4, stride: 8, batch: 12}
optimizer: {lr: 1.0e-3}
every: {validate: 2 passes}
