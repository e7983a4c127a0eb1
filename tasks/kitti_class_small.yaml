# Street classification for a laptop.
steps: 150
encoder: {model: resnet18.a1_in1k, pretrained: true}
tasks:
  street:
    type: classification
    data: kitti_road  # labelled by the files' prefixes: um, umm and uu
    size: [96, 320]
    batch: 12
    balanced: true
    augment: {flip: 0}
