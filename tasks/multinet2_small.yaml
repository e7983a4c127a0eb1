# MultiNet for a laptop: road and cars, from one forward pass of one encoder.
steps: 950
encoder: {model: resnet18.a1_in1k, pretrained: true}
tasks:
  road:
    type: segmentation
    data: kitti_road
    size: [192, 624]
    batch: 4
    weight: 6
    statistics: camera
  cars:
    type: detection
    data: kitti_object
    size: [192, 624]
    batch: 4
    statistics: camera
optimizer: {lr: 6.0e-3}
every: {validate: 475}
