#include "common/isa.h"

#include <stdexcept>

namespace torchrl {
namespace {

Isa best_isa() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                   __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")
               ? Isa::avx512
               : Isa::avx2;
#endif
  return Isa::baseline;
}

Isa active = best_isa();
thread_local bool avoids_avx512 = false;

}  // namespace

Isa active_isa() { return active == Isa::avx512 && avoids_avx512 ? Isa::avx2 : active; }

AvoidAvx512::AvoidAvx512(bool avoid) : before_(avoids_avx512) { avoids_avx512 |= avoid; }
AvoidAvx512::~AvoidAvx512() { avoids_avx512 = before_; }

const char* isa_name(Isa isa) { return isa == Isa::avx512 ? "avx512" : isa == Isa::avx2 ? "avx2" : "baseline"; }

std::vector<std::string> supported_isa_names() {
  std::vector<std::string> names;
  for (int isa = 0; isa <= static_cast<int>(best_isa()); ++isa) names.push_back(isa_name(static_cast<Isa>(isa)));
  return names;
}

void use_isa(const std::string& name) {
  const auto names = supported_isa_names();
  for (size_t isa = 0; isa < names.size(); ++isa)
    if (names[isa] == name) return void(active = static_cast<Isa>(isa));
  throw std::invalid_argument("this CPU does not have the instruction set '" + name + "'");
}

}  // namespace torchrl
