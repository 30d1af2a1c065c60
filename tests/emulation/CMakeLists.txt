# The core as a program that the tests drive through a pipe, for kernel paths that this CPU lacks.
cmake_minimum_required(VERSION 3.18)
project(core_server LANGUAGES CXX)

set(FORECHECK_WERROR ON CACHE BOOL "")
add_subdirectory(../../csrc core)
add_executable(core_server core_server.cpp)
target_link_libraries(core_server PRIVATE forecheck_core)

if(EMULATED_PATH)
  # That path's own source, built for the baseline CPU over portable intrinsics.
  target_sources(core_server PRIVATE ../../csrc/isa/${EMULATED_PATH}.cpp)
  target_include_directories(core_server SYSTEM PRIVATE include)
  target_compile_definitions(core_server PRIVATE EMULATED_PATH=${EMULATED_PATH})
  target_compile_options(core_server PRIVATE -Wno-psabi -O1)
  # The library's own paths would only take time to build.
  get_target_property(sources forecheck_core SOURCES)
  list(FILTER sources EXCLUDE REGEX "isa/")
  set_target_properties(forecheck_core PROPERTIES SOURCES "${sources}")
endif()
