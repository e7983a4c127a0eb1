# Car detection for a laptop.
steps: 400
encoder: {model: resnet18.a1_in1k, pretrained: true}
tasks:
  cars:
    type: detection
    data: kitti_object
    size: [192, 624]
    batch: 4
