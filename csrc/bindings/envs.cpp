// The native envs. torchrl/ops/envs.py keeps alive whatever they point to.
#include "bindings/bindings.h"
#include "envs/acrobot.h"
#include "envs/batch.h"
#include "envs/cart_pole.h"
#include "envs/mountain_car.h"
#include "envs/pendulum.h"

namespace torchrl {
namespace {

template <class Env>
void bind_env(nb::module_& module, const char* name) {
  using Batch = envs::Batch<Env>;
  using Counts = Address<uint64_t>;
  using Floats = Address<float>;
  using Flags = Address<uint8_t>;
  nb::class_<Batch, Stage>(module, name)
      .def("__init__",
           [](Batch* self, int64_t count, Address<double> values, Address<const double> ranges, Counts keys,
              Counts episodes, Counts steps, uint64_t max_steps, Address<const char> action, bool one_hot,
              Floats observation, Floats privileged, Floats reward, Flags done, Flags terminated, Flags truncated) {
             new (self) Batch({count, values, ranges, keys, episodes, steps, max_steps, action.pointer, one_hot,
                               observation, privileged, reward, done, terminated, truncated});
           })
      .def_static("sizes",
                  [] {
                    return std::tuple(Env::kStates, Env::kParameters, Env::kObservations, Env::kChoices, Env::kActions);
                  })
      .def(
          "step",
          [](Batch& batch) {
            batch.step(batch.all(), {});
            batch.throw_if_failed();
          },
          WithoutGil())
      .def(
          "restart",
          [](Batch& batch, Address<const uint8_t> ended) {
            batch.reset(batch.all(), ended);
            for (int64_t e = 0; e < batch.all().end; ++e)
              if (!ended.pointer[e]) batch.observe(e);
          },
          WithoutGil());
}

}  // namespace

void bind_envs(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("envs");
  bind_env<envs::Acrobot>(module, "Acrobot");
  bind_env<envs::CartPole>(module, "CartPole");
  bind_env<envs::MountainCar>(module, "MountainCar");
  bind_env<envs::MountainCarContinuous>(module, "MountainCarContinuous");
  bind_env<envs::Pendulum>(module, "Pendulum");
}

}  // namespace torchrl
