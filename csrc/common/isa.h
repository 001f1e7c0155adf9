// Which vector instructions the kernels use, chosen at run time.
#pragma once

#include <string>
#include <vector>

namespace torchrl {

enum class Isa { baseline, avx2, avx512 };

Isa active_isa();

// For brief work amid Python: on some processors AVX-512 lowers the clock for the next millisecond.
class AvoidAvx512 {
 public:
  explicit AvoidAvx512(bool avoid);
  ~AvoidAvx512();

 private:
  bool before_;
};

const char* isa_name(Isa isa);
std::vector<std::string> supported_isa_names();
// Tests use this to run every variant that the CPU has.
void use_isa(const std::string& name);

}  // namespace torchrl

// Calls the variant of a function that common/each_isa.h compiled for the active instruction set.
#if defined(__x86_64__)
#define TORCHRL_DISPATCH(...)                                                       \
  (::torchrl::active_isa() == ::torchrl::Isa::avx512 ? ::torchrl::avx512::__VA_ARGS__ \
   : ::torchrl::active_isa() == ::torchrl::Isa::avx2 ? ::torchrl::avx2::__VA_ARGS__   \
                                                     : ::torchrl::baseline::__VA_ARGS__)
#else
#define TORCHRL_DISPATCH(...) (::torchrl::baseline::__VA_ARGS__)
#endif
