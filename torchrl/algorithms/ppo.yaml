defaults: [_on_policy, _self_]

frames: 300_000
steps_per_batch: 256
anneal_lr: true
epochs: 10
batch_size: 128
clip_epsilon: 0.2

tuned:
  CartPole-v1: {frames: 100_000, steps_per_batch: 32, batch_size: 256, epochs: 20, gamma: 0.98, gae_lambda: 0.8}
  Pendulum-v1: {frames: 307_200, num_envs: 4, steps_per_batch: 1024, batch_size: 64, gamma: 0.95}

presets:
  # The work that benchmarks/ times against RLtools: 74 rounds of 4 x 1,024 frames.
  race:
    env: Pendulum-v1
    frames: 303_104
    num_envs: 4
    steps_per_batch: 1024
    epochs: 2
    batch_size: 256
    hidden: [64, 64]
    activation: relu
    lr: 1.0e-3
    anneal_lr: false
    gamma: 0.9
    gae_lambda: 0.95
    clip_epsilon: 0.2
    entropy_coeff: 0.0
    max_grad_norm: null
    init_std: 2.0
