# Masks, boxes and tags of the same frames, in one encoder pass.
steps: 400
encoder: {model: resnet18.a1_in1k, pretrained: true}
inputs:
  camera:
    size: [288, 384]
    batch: 8
    augment: {scale_chance: 0.5, shift: 0.03}  # mild, because the tags describe the whole frame
tasks:
  layout: {type: segmentation, input: camera, data: {format: mask_folder, root: data/camvid}}
  objects: {type: detection, input: camera, data: {format: coco, root: data/camvid}}
  tags: {type: attributes, input: camera, data: {format: table, root: data/camvid}}
optimizer: {lr: 3.0e-3, clip: 5}
every: {validate: 400}
