# MultiNet for a laptop: road and cars, from one pass of one encoder.
steps: 700
encoder: {model: resnet18.a1_in1k, pretrained: true}
tasks:
  road:
    type: segmentation
    data: kitti_road
    size: [192, 624]
    batch: 4
    weight: 4
    statistics: camera
  cars:
    type: detection
    data: kitti_object
    size: [192, 624]
    batch: 4
    statistics: camera
