# People in tiles of street frames, most of which are empty; `python -m benchmarks.tiles` writes them. The rate is
# constant and the weights are averaged, so that the score at any step says how soon it can be had.
steps: 1200
encoder: {model: resnet18.a1_in1k, pretrained: true}
freeze: [encoder.layer3, encoder.layer4]  # beyond the tap
tasks:
  people:
    type: segmentation
    data: {format: mask_folder, root: data/tiles, train: train, val: val}
    size: [32, 32]
    batch: 32
    tap: layer2
    width: 32
    augment: {scale: [0.7, 1.6], shift: 0.1, brightness: 0.15, contrast: 0.4, saturation: 0.5, hue: 0.1}
ema: 0.99
optimizer: {lr: 1.0e-3}
schedule: {decay: constant, warmup: 20}
every: {validate: 100}
validation: {metric: val/people/average_precision}
