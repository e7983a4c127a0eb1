# Road segmentation and person re-identification on one encoder.
steps: 600
encoder: {model: resnet18.a1_in1k, pretrained: true}
tasks:
  road:
    type: segmentation
    data: kitti_road
    size: [144, 480]
    batch: 4
  people:
    type: embedding
    data: market1501
    size: [128, 64]
    batch: 64
optimizer: {lr: 6.0e-3}
