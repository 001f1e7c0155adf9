// The loss heads. Each takes microseconds, so they keep the GIL.
#include "losses/losses.h"

#include "bindings/pointers.h"

namespace torchrl {

void bind_losses(nb::module_& module) {
  nb::enum_<Distance>(module, "Distance")
      .value("l1", Distance::l1)
      .value("l2", Distance::l2)
      .value("smooth_l1", Distance::smooth_l1);
  module.def("normalise_weights", by_address(&normalise_weights));
  module.def("td_target", by_address(&td_target));
  module.def("regression", by_address(&regression));
  module.def("maximise_value", by_address(&maximise_value));
  module.def("temperature_loss", by_address(&temperature_loss));
  module.def("clipped_surrogate", by_address(&clipped_surrogate));
  module.def("entropy_bonus", by_address(&entropy_bonus));
  module.def("smooth_action", by_address(&smooth_action));
}

}  // namespace torchrl
