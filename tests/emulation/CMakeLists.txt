# The core as a program that the tests drive through a pipe, for kernel paths that this CPU lacks.
cmake_minimum_required(VERSION 3.18)
project(core_server LANGUAGES CXX)

set(FORECHECK_WERROR ON CACHE BOOL "")
add_subdirectory(../../csrc core)
add_library(server OBJECT core_server.cpp)
target_link_libraries(server PUBLIC forecheck_core)
target_compile_options(server PRIVATE -O0)
add_executable(core_server)
target_link_libraries(core_server PRIVATE server)

if(WIN32)
  # One kernel path is compiled, unoptimised. The real dispatcher runs, and finds that path under every name.
  file(GLOB paths ../../csrc/isa/*.cpp)
  list(FILTER paths EXCLUDE REGEX "/(dispatch|avx2).cpp$")
  set_property(SOURCE ${paths} TARGET_DIRECTORY forecheck_core PROPERTY HEADER_FILE_ONLY ON)
  set_property(SOURCE ../../csrc/isa/dispatch.cpp TARGET_DIRECTORY forecheck_core
    PROPERTY COMPILE_DEFINITIONS zen4=avx2 avx512=avx2 avxvnni=avx2 generic=avx2)
  target_compile_definitions(forecheck_core PRIVATE FORECHECK_UNROLL=)
  target_compile_options(forecheck_core PRIVATE -O0)
elseif(CMAKE_CROSSCOMPILING)
  # For Arm, the default is the core as users get it, which takes minutes to compile.
  if(UNOPTIMISED)
    set_property(SOURCE ../../csrc/isa/generic.cpp TARGET_DIRECTORY forecheck_core PROPERTY HEADER_FILE_ONLY ON)
    set_property(SOURCE ../../csrc/isa/dispatch.cpp TARGET_DIRECTORY forecheck_core
      PROPERTY COMPILE_DEFINITIONS generic=neon)
    target_compile_definitions(forecheck_core PRIVATE FORECHECK_UNROLL=)
    target_compile_options(forecheck_core PRIVATE -O0)
  endif()
else()
  # `vnni_server` brings its own kernel paths, so it needs only the runtime.
  file(GLOB paths ../../csrc/isa/*.cpp)
  set_property(SOURCE ${paths} TARGET_DIRECTORY forecheck_core PROPERTY HEADER_FILE_ONLY ON)
  target_compile_options(forecheck_core PRIVATE -O0)
endif()

# This server builds the VNNI paths for AVX2, over emulated intrinsics, and shares all other objects.
add_executable(vnni_server emulated_dispatch.cpp ../../csrc/isa/avxvnni.cpp ../../csrc/isa/zen4.cpp)
target_link_libraries(vnni_server PRIVATE server)
target_include_directories(vnni_server SYSTEM PRIVATE include)
target_compile_definitions(vnni_server PRIVATE FORECHECK_UNROLL=)
target_compile_options(vnni_server PRIVATE -mavx2 -mfma -mf16c -Wno-psabi -O0)
