cmake_minimum_required(VERSION 3.24)
project(fredholm LANGUAGES CXX)

set(FREDHOLM_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (if nvcc is found), ON, ALL (for every card) or OFF")
option(FREDHOLM_WIDE_VECTORS "Build the CPU kernels for AVX2 and AVX-512 too" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

if(FREDHOLM_CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE) # nvcc may have been installed since the last build
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER AND FREDHOLM_CUDA STREQUAL "AUTO")
    set(FREDHOLM_CUDA OFF)
  elseif(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "FREDHOLM_CUDA is ${FREDHOLM_CUDA}, but no nvcc was found that works with "
      "this C++ compiler. Put one on the PATH, or name it in CUDACXX.")
  endif()
endif()
if(FREDHOLM_CUDA)
  include(cmake/architectures.cmake)
  fredholm_choose_architectures()
  message(STATUS "CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static) # so that the module imports without a driver
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
endif()

include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/*/*_cpu.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/*/*.cu)

pybind11_add_module(_C NO_EXTRAS ${binding_sources})
target_compile_definitions(_C PRIVATE FH_MODULE=_C)
# As one file, the bindings compile pybind11 once.
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${binding_sources} PROPERTIES UNITY_GROUP bindings)

function(add_instruction_set name vector_bytes)
  add_library(${name} OBJECT ${cpu_sources})
  target_compile_definitions(${name} PRIVATE FH_ISA=${name} FH_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_precompile_headers(${name} PRIVATE <cmath>)
  target_link_libraries(${name} PUBLIC OpenMP::OpenMP_CXX)
  target_link_libraries(_C PRIVATE ${name})
endfunction()

# Ties between distances must fall the same way on every instruction set.
set_source_files_properties(csrc/integral/nearest_cpu.cpp PROPERTIES
  COMPILE_OPTIONS -ffp-contract=off SKIP_PRECOMPILE_HEADERS ON)

# The baseline goes first: the linker keeps the first copy of any function that the sets share.
add_instruction_set(baseline 16)
if(FREDHOLM_WIDE_VECTORS AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_C PRIVATE FH_WIDE_VECTORS)
  add_instruction_set(avx2 32 -mavx2 -mfma -mtune=haswell)
  add_instruction_set(avx512 64 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mtune=skylake-avx512)
  target_precompile_headers(avx2 PRIVATE <immintrin.h>) # a tenth of their build
  target_precompile_headers(avx512 PRIVATE <immintrin.h>)
endif()

if(FREDHOLM_CUDA)
  target_sources(_C PRIVATE ${cuda_sources})
  if(FREDHOLM_CODE_FLAGS)
    set_target_properties(_C PROPERTIES CUDA_ARCHITECTURES OFF)
    target_compile_options(_C PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${FREDHOLM_CODE_FLAGS}>")
  endif()
  string(JOIN " " architectures ${CMAKE_CUDA_ARCHITECTURES})
  target_compile_definitions(_C PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:FH_CUDA_TOOLKIT=\"${CMAKE_CUDA_COMPILER_VERSION}\">"
    FH_CUDA="${architectures}")
endif()

install(TARGETS _C LIBRARY DESTINATION fredholm)
