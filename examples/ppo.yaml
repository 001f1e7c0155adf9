env: Pendulum-v1        # any Gymnasium env with a Box observation and a Box action
seed: 0
threads: 1
frames: 200_000
num_envs: 4
frames_per_batch: 4096
epochs: 10
batch_size: 128
hidden: [64, 64]
lr: 1.0e-3
max_grad_norm: 0.5
gamma: 0.9
gae_lambda: 0.95
clip_epsilon: 0.2
entropy_coeff: 0.0
eval_episodes: 20
