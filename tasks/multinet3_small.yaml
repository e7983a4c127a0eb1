# MultiNet for a laptop: road, cars and the kind of street, from one forward pass of one encoder.
steps: 850
encoder: {model: resnet18.a1_in1k, pretrained: true}
inputs:
  camera:
    size: [192, 624]
    batch: 12  # a third for each task
    # Strong, because there are few frames with cars.
    augment: {scale: [0.7, 1.6], shift: 0.1, brightness: 0.15, contrast: 0.4, saturation: 0.5, hue: 0.1}
tasks:
  road: {type: segmentation, input: camera, data: kitti_road}
  cars: {type: detection, input: camera, data: kitti_object}
  # Labelled by the files' prefixes: um, umm and uu.
  street: {type: classification, input: camera, data: kitti_road, balanced: true}
optimizer: {lr: 6.0e-3}
ema: 0.99
every: {validate: 850}
