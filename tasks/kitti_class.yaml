# KittiClass (Teichmann et al., 2016) at its published settings.
steps: 16000
encoder: {model: multinet_vgg16, pretrained: true}
tasks:
  street:
    type: classification
    data: kitti_streets
    size: [384, 1248]
    batch: 5
    head: multiclass2
    width: 100
    tap: pool5
    positive: [trunk, motorway, primary]
    balanced: true
    label_smoothing: 0
    augment: {scale: [1, 1], shift: 0, brightness: 0.0392, contrast: 0.15}
    train_eval: 0.1
optimizer:
  type: adam
  lr: 1.0e-5
  eps: 1.0e-5
  clip: 1
  penalties: {encoder.convs: 5.0e-4}
schedule: {decay: constant, warmup: 0}
every: {log: 40, validate: 300, checkpoint: 2000}
keep_checkpoints: 10
