defaults: [_off_policy, _self_]

hidden: [128, 128]
anneal_lr: true
max_grad_norm: 10.0
steps_per_batch: 64
updates_per_frame: 0.25
double: true            # the trained network chooses the next action (arXiv 1509.06461)
loss_function: l2       # l1, l2, or smooth_l1 (Huber)
target_every: 64        # updates between copies to the target network
final_epsilon: 0.04
exploration_share: 0.15 # of the frames, over which epsilon falls

tuned:
  CartPole-v1: {frames: 120_000, hidden: [64, 64], lr: 2.0e-3, batch_size: 256, target_every: 128, final_epsilon: 0.1}
  LunarLander-v3: {frames: 200_000, buffer_size: 100_000, exploration_share: 0.2, final_epsilon: 0.05}
