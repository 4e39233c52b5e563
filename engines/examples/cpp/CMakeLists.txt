cmake_minimum_required(VERSION 3.18)
project(segment LANGUAGES CXX)

find_package(pidnet REQUIRED)
add_executable(segment segment.cpp)
target_link_libraries(segment PRIVATE pidnet::pidnet)
