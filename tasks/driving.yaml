# Lanes, road and cars on one encoder. At inference one forward pass serves all three.
steps: 600
encoder: {model: resnet18.a1_in1k, pretrained: true}
tasks:
  lanes: {type: lanes, data: culane, size: [192, 624], batch: 4, width: 64, weight: 10, statistics: camera}
  road: {type: segmentation, data: kitti_road, size: [192, 624], batch: 4, weight: 4, statistics: camera}
  cars: {type: detection, data: kitti_object, size: [192, 624], batch: 4, statistics: camera}
optimizer: {clip: 5}
