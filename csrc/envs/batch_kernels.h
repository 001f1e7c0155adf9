// Steps up to kChunk envs. Compiled once for each instruction set, and written so that each loop over envs vectorises.

// Reads the actions of the envs from `first` on into action[kActions][kChunk]. False if one is not valid.
template <class Env>
bool read_actions(const envs::Arrays& arrays, int64_t first, int count, float (*__restrict action)[envs::kChunk]) {
  uint64_t invalid = 0;
  if constexpr (Env::kChoices == 0) {
    const float* given = static_cast<const float*>(arrays.action) + first * Env::kActions;
    for (int e = 0; e < count; ++e)
      for (int i = 0; i < Env::kActions; ++i) {
        action[i][e] = given[e * Env::kActions + i];
        invalid |= action[i][e] - action[i][e] != 0;  // infinite or NaN
      }
  } else if (arrays.one_hot) {
    const uint64_t* given = static_cast<const uint64_t*>(arrays.action) + first * Env::kChoices;
    for (int e = 0; e < count; ++e) {
      uint64_t sum = 0, index = 0;
      for (int i = 0; i < Env::kChoices; ++i) {
        const uint64_t entry = given[e * Env::kChoices + i];
        sum += entry, index += entry * i, invalid |= entry >> 1;
      }
      invalid |= sum ^ 1;
      action[0][e] = static_cast<int32_t>(index);
    }
  } else {
    const uint64_t* given = static_cast<const uint64_t*>(arrays.action) + first;
    for (int e = 0; e < count; ++e) {
      invalid |= given[e] >= Env::kChoices;
      action[0][e] = static_cast<int32_t>(given[e]);
    }
  }
  return !invalid;
}

// `arrays` is a copy, so that the compiler knows that no store changes it.
template <class Env>
void advance(const envs::Arrays arrays, int64_t first, int count, const float (*action)[envs::kChunk]) {
  double* const values = arrays.values + first;
  double observed[Env::kObservations][envs::kChunk], reward[envs::kChunk], terminated[envs::kChunk];
  TORCHRL_INDEPENDENT_ITERATIONS
  for (int e = 0; e < count; ++e) {
    double own[Env::kStates + Env::kParameters], observation[Env::kObservations];
    float own_action[Env::kActions];
    TORCHRL_UNROLL
    for (int i = 0; i < Env::kStates + Env::kParameters; ++i) own[i] = values[i * arrays.count + e];
    TORCHRL_UNROLL
    for (int i = 0; i < Env::kActions; ++i) own_action[i] = action[i][e];
    envs::Outcome outcome = Env::advance(own, own + Env::kStates, own_action);
    Env::observe(own, observation);
    TORCHRL_UNROLL
    for (int i = 0; i < Env::kStates; ++i) values[i * arrays.count + e] = own[i];
    TORCHRL_UNROLL
    for (int i = 0; i < Env::kObservations; ++i) observed[i][e] = observation[i];
    reward[e] = outcome.reward;
    terminated[e] = outcome.terminated;
  }

  float* const observation = arrays.observation + first * Env::kObservations;
  for (int e = 0; e < count; ++e)
    for (int i = 0; i < Env::kObservations; ++i) observation[e * Env::kObservations + i] = observed[i][e];
  TORCHRL_INDEPENDENT_ITERATIONS
  for (int e = 0; e < count; ++e) {
    const int64_t at = first + e;
    const uint8_t ends = static_cast<int32_t>(terminated[e]), is_cut = ++arrays.steps[at] >= arrays.max_steps;
    arrays.reward[at] = reward[e];
    arrays.terminated[at] = ends, arrays.truncated[at] = is_cut, arrays.done[at] = ends | is_cut;
  }
}
