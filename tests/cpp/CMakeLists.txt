# An outside project, which knows the library only as it is installed.
cmake_minimum_required(VERSION 3.18)
project(outside LANGUAGES C CXX)

find_package(pidnet REQUIRED)
find_package(Threads REQUIRED)
add_executable(run run.cpp)
target_link_libraries(run PRIVATE pidnet::pidnet Threads::Threads)
add_subdirectory(../../engines/examples/cpp example)
add_subdirectory(../../engines/examples/c c_example)
add_executable(misuse misuse.c)
target_link_libraries(misuse PRIVATE pidnet::pidnet)
set_target_properties(misuse PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
