# Road segmentation for a laptop.
steps: 300
encoder: {model: resnet18.a1_in1k, pretrained: true}
tasks:
  road:
    type: segmentation
    data: kitti_road
    size: [96, 320]
    batch: 8
