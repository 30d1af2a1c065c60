# The core without its bindings, so that the tests can also build it for another machine.
option(FORECHECK_WERROR "Treat compiler warnings as errors" OFF)
option(FORECHECK_THIS_CPU_ONLY "Build sooner, by not optimising the kernel paths that this CPU cannot run" OFF)
set(FORECHECK_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize takes them")

find_package(Threads REQUIRED)

add_library(forecheck_core STATIC
  isa/dispatch.cpp
  isa/generic.cpp
  runtime/attention.cpp
  runtime/convolution.cpp
  runtime/disk_table.cpp
  runtime/graph.cpp
  runtime/graph_experts.cpp
  runtime/graph_mixers.cpp
  runtime/graph_ngrams.cpp
  runtime/images.cpp
  runtime/indexed_attention.cpp
  runtime/linear_attention.cpp
  runtime/matrix.cpp
  runtime/memory.cpp
  runtime/program.cpp
  runtime/routing.cpp
  runtime/schedule.cpp
  runtime/sequence.cpp
  runtime/system.cpp
  runtime/thread_pool.cpp
  runtime/weight_cache.cpp
  sampling/filters.cpp
)
set_target_properties(forecheck_core PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
# The runtime compiles in half the time as one translation unit. Each kernel path needs its own, for `#pragma once`,
# and so does the file that includes windows.h, whose macros take common names.
set_target_properties(forecheck_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
file(GLOB paths isa/*.cpp)
set_source_files_properties(${paths} runtime/system.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_features(forecheck_core PUBLIC cxx_std_17)
target_include_directories(forecheck_core PUBLIC .)
target_link_libraries(forecheck_core PUBLIC Threads::Threads)
# A compiler that fuses on its own may round one tile unlike another, which breaks row invariance.
target_compile_options(forecheck_core PUBLIC -ffp-contract=off -fno-math-errno -Wall -Wextra)
if(FORECHECK_WERROR)
  target_compile_options(forecheck_core PUBLIC -Werror)
endif()

# Only these files get wider instructions, so one build runs on every CPU of its family.
function(add_kernel_path name)
  target_sources(forecheck_core PRIVATE isa/${name}.cpp)
  set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(forecheck_core PRIVATE FORECHECK_X86)
  set(avx2 -mavx2 -mfma -mf16c ${FORECHECK_KERNEL_OPTIONS})
  if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
    # Clang's `flatten` goes one call deep. A lambda left over keeps its tile in memory, at a third of the speed.
    list(APPEND avx2 -mllvm -inline-threshold=50000)
  endif()
  add_kernel_path(avx2 ${avx2})
  if(FORECHECK_THIS_CPU_ONLY)
    include(CheckCXXSymbolExists)
    set(CMAKE_REQUIRED_FLAGS -march=native)
    check_cxx_symbol_exists(__AVXVNNI__ "" has_avxvnni)
    check_cxx_symbol_exists(__AVX512VNNI__ "" has_avx512)
    set(avxvnni_level $<$<NOT:$<BOOL:${has_avxvnni}>>:-O0>)
    set(avx512_level $<$<NOT:$<BOOL:${has_avx512}>>:-O0>)
  endif()
  add_kernel_path(avxvnni ${avx2} -mavxvnni ${avxvnni_level})
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni ${avx512_level})
  add_kernel_path(avx512 ${avx512})
  add_kernel_path(zen4 ${avx512})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_compile_definitions(forecheck_core PRIVATE FORECHECK_ARM)
  # A tile takes all the registers, so a compiler that schedules before it allocates them spills many.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    set(in_order -fno-schedule-insns)
  else()
    set(in_order -mllvm -enable-misched=false)
  endif()
  if(APPLE)
    # The compiler's baseline is the M1, which has dot products, and which -march would replace.
    add_kernel_path(neon ${in_order})
    add_kernel_path(i8mm -Xclang -target-feature -Xclang +i8mm ${in_order})
  else()
    add_kernel_path(neon -march=armv8.2-a+dotprod ${in_order})
    add_kernel_path(i8mm -march=armv8.2-a+dotprod+i8mm ${in_order})
  endif()
endif()

if(FORECHECK_SANITIZE)
  # The assertions catch an index that is past a vector's size and within its capacity.
  target_compile_options(forecheck_core PUBLIC
    -fsanitize=${FORECHECK_SANITIZE} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS -O1 -g1)
  target_link_options(forecheck_core PUBLIC -fsanitize=${FORECHECK_SANITIZE})
  # Tracking the scope of every unrolled temporary nearly doubles the time that the kernels take to compile.
  set_property(SOURCE ${paths} APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize-address-use-after-scope)
endif()
