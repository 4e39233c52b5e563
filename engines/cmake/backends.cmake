# Finds the optional runtimes, and sets with_openvino and with_tensorrt.

# A static library would pass OpenVINO on to each program, so there it must be asked for.
if(PIDNET_OPENVINO AND NOT (static AND PIDNET_OPENVINO STREQUAL AUTO))
  # The openvino wheel holds the headers and a CMake config.
  execute_process(
    COMMAND python3 -c "import importlib.util as u; print(u.find_spec('openvino').submodule_search_locations[0])"
    OUTPUT_VARIABLE wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(OpenVINO QUIET COMPONENTS Runtime PATHS "${wheel}/cmake")
  if(OpenVINO_FOUND)
    set(with_openvino ON)
  elseif(NOT PIDNET_OPENVINO STREQUAL AUTO)
    message(FATAL_ERROR "OpenVINO was not found. Activate an environment that has its wheel, or set OpenVINO_DIR.")
  endif()
endif()

if(PIDNET_TENSORRT)
  set(roots ${TensorRT_ROOT} ENV TensorRT_ROOT)
  find_path(TensorRT_INCLUDE_DIR NvInferRuntime.h HINTS ${roots} PATH_SUFFIXES include)
  find_library(TensorRT_LIBRARY NAMES nvinfer tensorrt_rtx HINTS ${roots} PATH_SUFFIXES lib)
  find_path(CUDA_INCLUDE_DIR cuda.h HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME PATHS /usr/local/cuda
    PATH_SUFFIXES include)
  if(TensorRT_INCLUDE_DIR AND TensorRT_LIBRARY AND CUDA_INCLUDE_DIR)
    set(with_tensorrt ON)
  elseif(NOT PIDNET_TENSORRT STREQUAL AUTO)
    message(FATAL_ERROR "TensorRT or CUDA's headers were not found. Set TensorRT_ROOT and CUDAToolkit_ROOT. "
      "Found: ${TensorRT_INCLUDE_DIR}, ${TensorRT_LIBRARY}, ${CUDA_INCLUDE_DIR}")
  endif()
endif()
