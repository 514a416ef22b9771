# The CUDA module's own sources, built for the host against the stand-ins of this folder. It needs no toolkit.
set(cuda_dir ${PROJECT_SOURCE_DIR}/compute/cuda)
set(transports_dir ${PROJECT_SOURCE_DIR}/net/real/transports/cuda)
file(GLOB module_sources CONFIGURE_DEPENDS ${cuda_dir}/*.c ${transports_dir}/*.c)
set(entry_sources ${cuda_dir}/module.c ${transports_dir}/module.c)
file(GLOB kernel_sources CONFIGURE_DEPENDS ${cuda_dir}/*.cu)
file(GLOB runtime_sources CONFIGURE_DEPENDS *.c)

# Each .cu file is compiled as C++ through a file that includes it.
foreach(path ${kernel_sources})
  get_filename_component(name ${path} NAME)
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "#include \"${path}\"\n")
  list(APPEND module_sources ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
endforeach()

# Few blocks and small pinned buffers, so that even small inputs make the kernels loop and the ring of buffers wrap.
add_compile_definitions(APIARY_EMULATED BLOCKS_MAX=5 STAGING_BYTES=262144UL)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fno-exceptions;-fno-strict-aliasing;-Wno-unknown-pragmas;-Wno-pass-failed;-g1>")
include_directories(include)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulated)
set(CMAKE_SHARED_MODULE_PREFIX "")

set(helpers ${CUDA_MODULE_HELPERS})
add_custom_target(emulated_modules)

# build/emulated/NAME.so. What a source of its own defines takes the place of the archive's.
function(emulated_module name archive)
  add_library(emulated_${name} MODULE ${entry_sources} ${ARGN})
  target_link_libraries(emulated_${name} ${archive})
  set_target_properties(emulated_${name} PROPERTIES OUTPUT_NAME ${name} LINKER_LANGUAGE CXX)
  add_dependencies(emulated_modules emulated_${name})
endfunction()

list(REMOVE_ITEM module_sources ${entry_sources})
add_library(emulation STATIC ${module_sources} ${runtime_sources} ${helpers})
target_link_libraries(emulation Threads::Threads m ${CMAKE_DL_LIBS})
emulated_module(cuda emulation)

# The same under the sanitizers, for device-check-sanitized. UBSan catches a misaligned wide load.
if(APIARY_SANITIZE)
  add_library(emulation_sanitized ALIAS emulation)
else()
  # The program's copy of the pool is not instrumented, and so would not unpoison what the module's copy has poisoned.
  set_source_files_properties(${PROJECT_SOURCE_DIR}/base/block_pool.c PROPERTIES COMPILE_OPTIONS -fno-sanitize=address)
  add_library(emulation_sanitized STATIC ${module_sources} ${runtime_sources} ${helpers})
  target_compile_options(emulation_sanitized PUBLIC -fsanitize=address,alignment,bounds -fno-sanitize-recover=all)
  target_link_libraries(emulation_sanitized Threads::Threads m ${CMAKE_DL_LIBS} -fsanitize=address,alignment,bounds)
endif()
emulated_module(sanitized emulation_sanitized)

# A module with one fault planted in a copy of one file, which the suite must catch. `user` is the source to rebuild.
# It has the sanitizers unless a last argument names the other archive.
function(planted_fault name file user right wrong)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${cuda_dir}/${file})
  file(READ ${cuda_dir}/${file} text)
  string(REPLACE "${right}" "${wrong}" faulty "${text}")
  if(faulty STREQUAL text)
    message(FATAL_ERROR "The fault ${name} cannot be planted: ${file} no longer has \"${right}\"")
  endif()
  file(CONFIGURE OUTPUT ${name}/compute/cuda/${file} CONTENT "@faulty@" @ONLY)
  if(user MATCHES "\\.cu$")
    set(source ${CMAKE_CURRENT_BINARY_DIR}/${name}/user.cpp)
  else()
    set(source ${CMAKE_CURRENT_BINARY_DIR}/${name}/user.c)
  endif()
  file(CONFIGURE OUTPUT ${source} CONTENT "#include \"compute/cuda/${user}\"\n")
  set(archives ${ARGN} emulation_sanitized)
  list(GET archives 0 archive)
  emulated_module(${name} ${archive} ${source})
  target_include_directories(emulated_${name} BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name})
endfunction()

planted_fault(no_barrier sums.cu sums.cu "__syncthreads();" "")
planted_fault(no_second_barrier grid.h rows.cu "__syncthreads(); //" "//")
planted_fault(overrun grid.h averaging.cu "group < (count) / N" "group <= (count) / N")
planted_fault(misaligned grid.h averaging.cu "% (4 * sizeof(Values))" "% sizeof(Values)")
planted_fault(early_reuse copies.c copies.c "if (staging->is_queued &&" "if (staging->is_queued && staging->download_targets.count &&")
planted_fault(early_release copies.c copies.c "*ARRAY_APPEND(queue->blocks_in_flight) = block_retain(host.block);" "")
planted_fault(free_on_caller memory.c memory.c "cleanup_submit(gpu->cleanup, &allocation->freeing);"
  "free_allocation(&allocation->freeing);")
planted_fault(free_while_open memory.c memory.c ".waits = is_exported" ".waits = false" emulation)
