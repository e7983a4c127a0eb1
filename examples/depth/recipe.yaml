# A task type, a format and an encoder from the files beside this one.
steps: 200
encoder: {model: "tiny:Tiny", options: {width: 16}}
tasks:
  depth:
    type: depth:Depth
    data: {format: "pairs:Pairs", root: scenes}
    size: [64, 64]
    batch: 16
    augment: {flip: 0.5}
    mining: {schedule: smooth, base: 1, step: 200, ceil: 2}
