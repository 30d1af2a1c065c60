cmake_minimum_required(VERSION 3.18)
project(forecheck LANGUAGES CXX)

option(FORECHECK_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# NOMINSIZE: nanobind would otherwise compile the kernels with -Os.
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS
  csrc/bindings.cpp
  csrc/isa/dispatch.cpp
  csrc/isa/generic.cpp
  csrc/runtime/attention.cpp
  csrc/runtime/graph.cpp
  csrc/runtime/matrix.cpp
  csrc/runtime/memory.cpp
  csrc/runtime/program.cpp
  csrc/runtime/sequence.cpp
  csrc/runtime/thread_pool.cpp
)
target_include_directories(_core PRIVATE csrc)
target_link_libraries(_core PRIVATE Threads::Threads)
# A compiler that fuses on its own may round one tile unlike another, which breaks row invariance.
target_compile_options(_core PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra)
if(FORECHECK_WERROR)
  target_compile_options(_core PRIVATE -Werror)
endif()

# Only these files get wider instructions, so one build runs on every x86-64 CPU.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(_core PRIVATE csrc/isa/avx2.cpp csrc/isa/avx512.cpp)
  target_compile_definitions(_core PRIVATE FORECHECK_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  set_source_files_properties(csrc/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "${avx2}")
  set_source_files_properties(csrc/isa/avx512.cpp PROPERTIES COMPILE_OPTIONS
    "${avx2};-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mavx512vnni")
endif()

install(TARGETS _core LIBRARY DESTINATION forecheck/backends/native)
