defaults: [_off_policy, _self_]

hidden: [128, 128]
anneal_lr: true
max_grad_norm: 10.0
steps_per_batch: 16
updates_per_frame: 0.5
double: true            # the trained network chooses the next action (arXiv 1509.06461)
target_every: 128       # updates between copies to the target network
final_epsilon: 0.04
exploration_share: 0.15 # of the frames, over which epsilon falls
