# MultiNet for a laptop: road and cars, from one forward pass of one encoder.
steps: 950
encoder: {model: resnet18.a1_in1k, pretrained: true}
inputs:
  camera:
    size: [192, 624]
    batch: 8  # half road frames, half object frames
    # Strong, because there are few frames with cars.
    augment: {scale: [0.7, 1.6], shift: 0.1, brightness: 0.15, contrast: 0.4, saturation: 0.5, hue: 0.1}
tasks:
  road: {type: segmentation, input: camera, data: kitti_road}
  cars: {type: detection, input: camera, data: kitti_object}
optimizer: {lr: 6.0e-3}
every: {validate: 475}
