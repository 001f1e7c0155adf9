defaults: [_common, _self_]

steps_per_batch: 1      # steps of each env between rounds of updates
updates_per_frame: 1.0
random_frames: 1000     # frames of random actions before learning starts
batch_size: 128
buffer_size: 1_000_000
priority_alpha: 0.0     # above 0, replay is prioritized
priority_beta: 0.4
