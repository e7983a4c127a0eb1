# LRCN on UCF101 at the settings of its authors' Caffe recipe (Donahue et al., 2015). Theirs starts from ImageNet's
# weights: give those with warm_start, or choose a pretrained encoder and remove `tap`.
steps: 30000
encoder: caffe_alexnet
tasks:
  actions:
    type: video
    data: ucf101
    size: [240, 320]
    crop: [227, 227]
    tap: fc6
    clip: 16
    stride: 1
    batch: 24
    normalize: false
    classifier: lstm
    lstm: {hidden: 256, pooling: reshape}
    dropout: 0.5
    label_smoothing: 0
    augment: {scale: [1, 1], shift: 0, brightness: 0, contrast: 0}
    eval_clips: all
    gap: -8
    eval_crops: 10
    clip_fusion: probabilities
optimizer: {type: sgd, lr: 1.0e-3, weight_decay: 0.005, clip: 5, multipliers: {heads.actions.linear: 10}}
schedule: {decay: staircase, warmup: 0, drops: 3, factor: 0.1}
every: {validate: 10000, checkpoint: 1 pass}
