# Captions of Flickr8k for a laptop: a frozen encoder, whose features are computed once.
epochs: 10
encoder: {model: resnet18.a1_in1k, pretrained: true}
freeze: encoder
tasks:
  captions: {type: captioning, data: flickr8k, size: [224, 224], batch: 64, augment: false, rare: 2, longest: 24}
every: {validate: 2 passes}
