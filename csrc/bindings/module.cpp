// The compiled module. It trusts its arguments: ops/ checks them and allocates the outputs.
#include "bindings/call.h"
#include "cpu/isa.h"
#include "cuda/device.h"

PYBIND11_MODULE(FH_MODULE, module) {
  module.def("instruction_sets", &fredholm::supported_isas);
#ifdef FH_CUDA
  module.attr("cuda_architectures") = FH_CUDA;
  module.def("cuda_refusal", &fredholm::cuda::refusal);
  module.def("cuda_has_tensor_cores", &fredholm::cuda::has_tensor_cores);
  module.def("cuda_channel_limit", &fredholm::cuda::channel_limit);
#else
  module.attr("cuda_architectures") = "";
#endif
#ifdef FH_CUDA_TOOLKIT
  module.attr("cuda_toolkit") = FH_CUDA_TOOLKIT;
#else
  module.attr("cuda_toolkit") = "";
#endif
  fredholm::bind_integral(module);
  fredholm::bind_mesh(module);
  fredholm::bind_partition(module);
  fredholm::bind_replay(module);
  fredholm::bind_solver(module);
  fredholm::bind_spectral(module);
  fredholm::bind_summation(module);
}
