defaults: [_on_policy, _self_]

frames: 400_000
steps_per_batch: 8
anneal_lr: true
gae_lambda: 1.0
normalize_advantage: false
