# The suite for all back ends, and its program. It needs no Criterion, so that it can be copied to a machine with a GPU.
apiary_library(apiary_device_suite FOLDERS ${CMAKE_CURRENT_SOURCE_DIR} LINKS apiary_compute_cpu)
add_executable(device-check main.c)
target_link_libraries(device-check apiary_device_suite)
if(TARGET apiary_cuda)
  add_dependencies(device-check apiary_cuda)
endif()

# The same with the sanitizer's runtime, which the sanitized emulation needs.
add_executable(device-check-sanitized main.c)
target_link_libraries(device-check-sanitized apiary_device_suite)
if(NOT APIARY_SANITIZE)
  target_link_options(device-check-sanitized PRIVATE -fsanitize=address,alignment,bounds)
endif()
set_target_properties(device-check-sanitized PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulated)
