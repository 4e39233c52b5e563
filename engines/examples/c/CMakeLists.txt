cmake_minimum_required(VERSION 3.18)
project(areas LANGUAGES C)

find_package(pidnet REQUIRED)
add_executable(areas areas.c)
target_link_libraries(areas PRIVATE pidnet::pidnet)
