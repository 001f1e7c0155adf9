// The loss heads.
#include "losses/losses.h"

#include "bindings/calls.h"

namespace torchrl {

void bind_losses(nb::module_& module) {
  nb::enum_<Distance>(module, "Distance")
      .value("l1", Distance::l1)
      .value("l2", Distance::l2)
      .value("smooth_l1", Distance::smooth_l1);
  module.def("normalise_weights", recorded(&normalise_weights));
  module.def("td_target", recorded(&td_target));
  module.def("regression", recorded(&regression));
  module.def("maximise_value", recorded(&maximise_value));
  module.def("temperature_loss", recorded(&temperature_loss));
  module.def("clipped_surrogate", recorded(&clipped_surrogate));
  module.def("entropy_bonus", recorded(&entropy_bonus));
  module.def("smooth_action", recorded(&smooth_action));
}

}  // namespace torchrl
