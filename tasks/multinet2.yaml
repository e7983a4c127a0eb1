# MultiNet with road and cars (Teichmann et al., 2016) at its published settings.
steps: 200000
encoder: {model: multinet_vgg16, pretrained: true, options: {fc: true}}
tasks:
  road:
    type: segmentation
    data: kitti_road
    size: [384, 1248]
    batch: 1
    head: fcn8s
    tap: fc7
    class_weights: [1, 1]
    dice: 0
    divide_by: all
    augment: {scale: [1, 1], shift: 0, brightness: 0, contrast: 0, saturation: 0, hue: 0, trim: 32, trim_chance: 0.8}
    train_eval: 1
  cars:
    type: detection
    data: kitti_object
    size: [384, 1248]
    batch: 5
    head: fastbox
    tap: pool5
    merge_iou: 0.35
    shown_score: 0.5
    augment:
      {scale: [0.9, 1.1], narrowest_box: 20, shift: [0.0417, 0.0128], brightness: 0.1176, contrast: 0.25, saturation: 0, hue: 0}
    train_eval: 0.2
optimizer:
  type: adam
  lr: 1.0e-5
  eps: 1.0e-5
  clip: 1
  penalties: {encoder.convs: 5.0e-4, heads.road.scores: 5.0e-4}
schedule: {decay: constant, warmup: 0}
every: {log: 200, validate: 1000, checkpoint: 10000}
keep_checkpoints: 10
