# DeepSORT's appearance model with the triplet loss, at the settings of Wojke and Bewley, 2018.
steps: 100000
encoder: deepsort
tasks:
  people:
    type: embedding
    # A tenth of the identities is held out for validation. For the test set: raytrain eval RUN --split test
    data: {format: market1501, root: data/market1501, val: none, hold_out: shuffled, split_seed: 1234}
    size: [128, 64]
    batch: 128
    per_identity: 4
    neck: false
    pooling: average
    softmax: 0
    triplet: 1
    augment: {shift: 0}
optimizer: {type: adam, lr: 1.0e-3, penalties: {encoder: 1.0e-8}}
schedule: {decay: constant, warmup: 0}
validation: {metric: val/people/cmc1}
every: {log: 100, validate: 2000, checkpoint_seconds: 300}
