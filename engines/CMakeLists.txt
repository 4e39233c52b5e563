cmake_minimum_required(VERSION 3.18)
set(package "${CMAKE_CURRENT_SOURCE_DIR}/../pidnet_deploy")
file(READ "${package}/core/version.py" version)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(pidnet VERSION ${version} LANGUAGES CXX)

set(PIDNET_OPENVINO AUTO CACHE STRING "Run ONNX files with OpenVINO: ON, OFF or AUTO")
set(PIDNET_TENSORRT AUTO CACHE STRING "Run plans with TensorRT: ON, OFF or AUTO")
if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(static OFF)
set(kind SHARED)
if(DEFINED BUILD_SHARED_LIBS AND NOT BUILD_SHARED_LIBS)
  set(static ON)
  set(kind STATIC)
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(cmake/backends.cmake)
find_package(Threads REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(nlohmann_json 3.9 QUIET)
if(NOT nlohmann_json_FOUND)
  message(FATAL_ERROR "nlohmann_json was not found. On Debian and Ubuntu, install nlohmann-json3-dev.")
endif()

add_library(pidnet ${kind}
  src/c_api.cpp src/card.cpp src/files.cpp src/frame.cpp src/mask.cpp src/native.cpp src/preprocess.cpp
  src/segmenter.cpp src/tiles.cpp src/workers.cpp)
add_library(pidnet::pidnet ALIAS pidnet)
target_compile_features(pidnet PUBLIC cxx_std_17)
target_compile_options(pidnet PRIVATE -Wall -Wextra -fno-trapping-math)  # which lets comparisons vectorise
# These take the longest to compile, for their headers, and have no loop over pixels.
set_source_files_properties(src/card.cpp src/native.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
target_include_directories(pidnet PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(pidnet PRIVATE
  $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> OpenSSL::Crypto Threads::Threads ${CMAKE_DL_LIBS})
# An RPATH, unlike a RUNPATH, also finds what OpenVINO's and TensorRT's libraries need beside them.
target_link_options(pidnet PRIVATE LINKER:--disable-new-dtags)
set_target_properties(pidnet PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  CXX_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)

file(READ "${package}/imaging/pipeline.ptx" ptx)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${package}/imaging/pipeline.ptx")
configure_file(cmake/pipeline_ptx.hpp.in pipeline_ptx.hpp @ONLY)

set(backends "native (CPU engines)")
if(with_openvino)
  string(APPEND backends ", openvino (ONNX files)")
  target_sources(pidnet PRIVATE src/openvino.cpp)
  target_compile_definitions(pidnet PRIVATE PIDNET_OPENVINO)
  target_link_libraries(pidnet PRIVATE openvino::runtime)
  if(NOT static AND wheel AND OpenVINO_DIR STREQUAL "${wheel}/cmake")
    # What is installed must not need the Python environment, so it gets a copy of these.
    set(names openvino openvino_*_cpu_plugin openvino_onnx_frontend tbb* hwloc*)
    list(TRANSFORM names REPLACE ".+" "${wheel}/libs/lib\\0.so*")
    file(GLOB runtime ${names})
    install(FILES ${runtime} DESTINATION "${CMAKE_INSTALL_LIBDIR}/pidnet")
    set_property(TARGET pidnet APPEND PROPERTY INSTALL_RPATH "$ORIGIN/pidnet")
  else()
    set_property(TARGET pidnet PROPERTY INSTALL_RPATH_USE_LINK_PATH ON)
  endif()
endif()
if(with_tensorrt)
  string(APPEND backends ", tensorrt (plans)")
  target_sources(pidnet PRIVATE src/driver.cpp src/gpu.cpp src/tensorrt.cpp)
  target_compile_definitions(pidnet PRIVATE PIDNET_TENSORRT)
  target_include_directories(pidnet PRIVATE "${PROJECT_BINARY_DIR}")
  target_include_directories(pidnet SYSTEM PRIVATE "${TensorRT_INCLUDE_DIR}" "${CUDA_INCLUDE_DIR}")
  target_link_libraries(pidnet PRIVATE "${TensorRT_LIBRARY}")
  get_filename_component(folder "${TensorRT_LIBRARY}" DIRECTORY)
  set_property(TARGET pidnet APPEND PROPERTY INSTALL_RPATH "$ORIGIN/pidnet" "${folder}")
endif()
message(STATUS "pidnet backends: ${backends}")

set(config "${CMAKE_INSTALL_LIBDIR}/cmake/pidnet")
write_basic_package_version_file(pidnetConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS pidnet EXPORT pidnet)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT pidnet NAMESPACE pidnet:: FILE pidnetTargets.cmake DESTINATION "${config}")
configure_file(cmake/pidnetConfig.cmake.in pidnetConfig.cmake @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/pidnetConfig.cmake" "${PROJECT_BINARY_DIR}/pidnetConfigVersion.cmake"
  DESTINATION "${config}")
