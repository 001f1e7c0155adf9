env: CartPole-v1        # any Gymnasium env with a Box observation and a Discrete action
seed: 0
threads: 1
frames: 100_000
learning_starts: 1000
frames_per_batch: 16
updates_per_batch: 8
buffer_size: 100_000
batch_size: 128
hidden: [128, 128]
lr: 1.0e-3              # falls in a line to 0
max_grad_norm: 10.0
gamma: 0.99
target_every: 128       # updates between copies to the target network
final_epsilon: 0.04
exploration_frames: 15_000
report_episodes: 20
eval_episodes: 20
