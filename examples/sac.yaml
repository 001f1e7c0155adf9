env: Pendulum-v1        # any Gymnasium env with a Box observation and a bounded Box action
seed: 0
threads: 1
frames: 15_000
random_frames: 100      # frames of random actions before learning starts
updates_per_frame: 1.0
buffer_size: 100_000
batch_size: 128
hidden: [64, 64]
lr: 1.0e-3
gamma: 0.99
tau: 0.005              # how far the target critics move at each update
alpha: 0.5              # the temperature at the start
report_every: 1000
eval_episodes: 20
