# The core as a program that the tests drive through a pipe, for kernel paths that this CPU lacks.
cmake_minimum_required(VERSION 3.18)
project(core_server LANGUAGES CXX)

set(FORECHECK_WERROR ON CACHE BOOL "")
add_subdirectory(../../csrc core)
add_library(server OBJECT core_server.cpp)
target_link_libraries(server PUBLIC forecheck_core)
target_compile_options(server PRIVATE -O1)
add_executable(core_server)
target_link_libraries(core_server PRIVATE server)

# Only NEON is run from the library. Its other paths need only compile, which is far quicker unoptimised.
file(GLOB unused_paths ../../csrc/isa/*.cpp)
if(CMAKE_CROSSCOMPILING)
  list(FILTER unused_paths EXCLUDE REGEX "/neon.cpp$")
endif()
set_property(SOURCE ${unused_paths} TARGET_DIRECTORY forecheck_core APPEND PROPERTY COMPILE_OPTIONS -O0)

# Each of these servers builds one path for the baseline CPU, over portable intrinsics, and shares all other objects.
foreach(path avxvnni zen4)
  add_executable(${path}_server emulated_dispatch.cpp ../../csrc/isa/${path}.cpp)
  target_link_libraries(${path}_server PRIVATE server)
  target_include_directories(${path}_server SYSTEM PRIVATE include)
  target_compile_definitions(${path}_server PRIVATE EMULATED_PATH=${path})
  target_compile_options(${path}_server PRIVATE -Wno-psabi -O1)
endforeach()
