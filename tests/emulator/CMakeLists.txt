# The CUDA kernels, unchanged, as a host module named _emulated. __init__.py builds it.
cmake_minimum_required(VERSION 3.24)
project(fredholm_emulator LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

cmake_path(SET csrc NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc)
file(GLOB binding_sources CONFIGURE_DEPENDS ${csrc}/bindings/*.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS ${csrc}/*/*.cu faults.cu ptx.cu)

pybind11_add_module(_emulated NO_EXTRAS ${binding_sources} ${cuda_sources}
  block.cpp driver.cpp runtime.cpp)
target_link_libraries(_emulated PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(_emulated PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${binding_sources} PROPERTIES UNITY_GROUP bindings)
target_include_directories(_emulated PRIVATE ${csrc} include)
target_compile_definitions(_emulated PRIVATE FH_EMULATE FH_MODULE=_emulated FH_CUDA="emulator")
target_compile_options(_emulated PRIVATE -Wall -Wextra -Wno-unknown-pragmas)

add_library(cuda SHARED libcuda.cpp)
set_target_properties(cuda PROPERTIES SOVERSION 1)
target_link_libraries(cuda PRIVATE ${CMAKE_DL_LIBS})

# A misaligned 16-byte access is a fault on a GPU, so here it traps too.
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
  "-O2;-fno-strict-aliasing;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
# The fortified _longjmp refuses to jump between stacks.
set_source_files_properties(block.cpp PROPERTIES COMPILE_OPTIONS "-O2;-U_FORTIFY_SOURCE")
