# MultiNet for a laptop: road, cars and the kind of street, from one forward pass of one encoder.
steps: 850
encoder: {model: resnet18.a1_in1k, pretrained: true}
tasks:
  road:
    type: segmentation
    data: kitti_road
    size: [192, 624]
    batch: 4
    weight: 16  # its loss is far smaller than that of the cars
    statistics: camera
  cars:
    type: detection
    data: kitti_object
    size: [192, 624]
    batch: 4
    statistics: camera
  street:
    type: classification
    data: kitti_road  # labelled by the files' prefixes: um, umm and uu
    size: [192, 624]
    batch: 4
    balanced: true
    augment: {flip: 0}
    weight: 0.2
    statistics: camera
optimizer: {lr: 6.0e-3}
ema: 0.99
every: {validate: 850}
