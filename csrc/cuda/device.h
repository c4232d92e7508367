// What the bindings ask of the CUDA back end, apart from its kernels.
#pragma once

#include <string>

#include "common/portable.h"

namespace fredholm::cuda {

// Why this build cannot run on the device, or nothing if it can.
std::string refusal(int device);

// The most input, hidden or output channels that the fused layer and the pointwise network take.
Index channel_limit(bool is_double);

// Whether the code that the card runs was compiled for sm_80 or later. A new card may be running
// code for an old one.
bool has_tensor_cores(int device);

}  // namespace fredholm::cuda
