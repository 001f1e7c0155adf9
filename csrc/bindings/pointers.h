// Binds a kernel as it is, taking an address wherever it takes a pointer.
#pragma once

#include "bindings/bindings.h"

namespace torchrl {

template <class T>
using Passed = std::conditional_t<std::is_pointer_v<T>, Address<std::remove_pointer_t<T>>, T>;

template <class Result, class... Arguments>
auto by_address(Result (*kernel)(Arguments...)) {
  return [kernel](Passed<Arguments>... arguments) { return kernel(arguments...); };
}

template <class Result, class Owner, class... Arguments>
auto by_address(Result (Owner::*kernel)(Arguments...) const) {
  return [kernel](const Owner& owner, Passed<Arguments>... arguments) { return (owner.*kernel)(arguments...); };
}

}  // namespace torchrl
