// A fused update records its kernel calls once, and then makes them all without returning to Python.
#pragma once

#include <functional>

#include "bindings/bindings.h"

namespace torchrl {

struct Call {
  std::function<void()> make;
};

template <class T>
using Passed = std::conditional_t<std::is_pointer_v<T>, Address<std::remove_pointer_t<T>>, T>;

// Binds a kernel as a function that returns its Call, and takes an address wherever the kernel takes a pointer.
template <class... Arguments>
auto recorded(void (*kernel)(Arguments...)) {
  return [kernel](Passed<Arguments>... arguments) { return Call{[=] { kernel(arguments...); }}; };
}

template <class Owner, class... Arguments>
auto recorded(void (Owner::*kernel)(Arguments...) const) {
  return [kernel](Owner owner, Passed<Arguments>... arguments) { return Call{[=] { (owner.*kernel)(arguments...); }}; };
}

}  // namespace torchrl
