# The CUDA module: the device of compute/cuda, and the transports of net/real/transports/cuda.
# Without the toolkit it is left out, and nothing else changes.

# It is loaded into a program that exports nothing, so it has its own copy of the helpers that it uses.
set(CUDA_MODULE_HELPERS block.c block_pool.c command_name.c error.c log.c memory.c thread.c)
list(TRANSFORM CUDA_MODULE_HELPERS PREPEND ${PROJECT_SOURCE_DIR}/base/)

if(NOT APIARY_CUDA)
  return()
endif()

# Machine code for the A100 and H100, and PTX that the driver compiles for the rest.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real)
endif()
find_package(CUDAToolkit 11.8 QUIET)
if(CUDAToolkit_FOUND AND TARGET CUDA::cublas)
  include(CheckLanguage)
  set(ENV{PATH} "$ENV{PATH}:${CUDAToolkit_BIN_DIR}")
  check_language(CUDA)
endif()
if(NOT CMAKE_CUDA_COMPILER OR NOT TARGET CUDA::cublas)
  message(STATUS "No CUDA toolkit 11.8 or later with cuBLAS: building without the CUDA module")
  return()
endif()
enable_language(CUDA)

file(GLOB cuda_sources CONFIGURE_DEPENDS compute/cuda/*.c compute/cuda/*.cu net/real/transports/cuda/*.c)
add_library(apiary_cuda MODULE ${cuda_sources} ${CUDA_MODULE_HELPERS})
target_link_libraries(apiary_cuda PRIVATE CUDA::cudart_static Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(apiary_cuda PRIVATE LINKER:--no-undefined)
# cuBLAS and NCCL are opened at run time, so only their headers are needed here.
target_compile_definitions(apiary_cuda PRIVATE TOOLKIT_FOLDERS="${CUDAToolkit_LIBRARY_DIR}:/usr/local/cuda/lib64")
# A kernel that spills registers, or keeps an array in local memory, draws a warning.
target_compile_options(apiary_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${APIARY_WERROR}>>:--Werror=all-warnings>")
set_target_properties(apiary_cuda PROPERTIES
  CUDA_STANDARD 17
  CUDA_RUNTIME_LIBRARY Static
  C_VISIBILITY_PRESET hidden
  CUDA_VISIBILITY_PRESET hidden
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/apiary)
add_dependencies(apiary apiary_cuda)
if(SKBUILD)
  install(TARGETS apiary_cuda LIBRARY DESTINATION apiary)
else()
  install(TARGETS apiary_cuda LIBRARY DESTINATION lib/apiary COMPONENT cuda)
endif()
