cmake_minimum_required(VERSION 3.18)
project(forecheck LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
target_link_libraries(_core PRIVATE forecheck_core)

install(TARGETS _core LIBRARY DESTINATION forecheck)
