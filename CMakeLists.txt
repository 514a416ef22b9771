cmake_minimum_required(VERSION 3.22)
project(Apiary VERSION 0.1.0 LANGUAGES C CXX)

option(APIARY_CUDA "Build the CUDA module if the toolkit is found" ON)
option(APIARY_PROGRAMS "Build sim, real and results, and not only the library" ON)
option(APIARY_TESTS "Build the tests" ON)
option(APIARY_BENCH "Build the programs that ./run bench compares with" OFF)
option(APIARY_WERROR "Treat warnings as errors" OFF)
set(APIARY_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME main)
include(GNUInstallDirs)
include(cmake/compiler.cmake)
include(cmake/dependencies.cmake)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(GENERATED_DIR ${PROJECT_BINARY_DIR}/generated)
include_directories(${PROJECT_SOURCE_DIR})
include_directories(SYSTEM ${GENERATED_DIR})

# A static library of every C file in some folders, but for the programs' main.c.
function(apiary_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOLDERS;SOURCES;LINKS")
  list(TRANSFORM arg_FOLDERS APPEND "/*.c")
  file(GLOB sources CONFIGURE_DEPENDS ${arg_FOLDERS})
  list(FILTER sources EXCLUDE REGEX "/main\\.c$")
  add_library(${name} STATIC ${sources} ${arg_SOURCES})
  target_link_libraries(${name} PUBLIC ${arg_LINKS})
endfunction()

include(cmake/generated.cmake)

# Each top-level folder is the target apiary_FOLDER, and links only the folders before it in docs/architecture.md.
# A part that not every user of the folder should link is a target of its own, apiary_FOLDER_PART.
apiary_library(apiary_base FOLDERS base LINKS OpenSSL::Crypto PkgConfig::JANSSON PkgConfig::SODIUM Threads::Threads m)
target_include_directories(apiary_base SYSTEM PRIVATE ${XXHASH_INCLUDE_DIRS})
apiary_library(apiary_compute FOLDERS compute compute/experts LINKS apiary_base ${CMAKE_DL_LIBS})

apiary_library(apiary_net_wire FOLDERS net net/wire SOURCES ${PROTO_SOURCES}
  LINKS apiary_compute PkgConfig::PROTOBUF_C PkgConfig::MSGPACK)
apiary_library(apiary_net_core FOLDERS net/core LINKS apiary_net_wire)
# The protocols are compiled once and linked into both worlds.
apiary_library(apiary_net FOLDERS net/dht net/moe net/nat net/transfer
  net/averaging net/averaging/agreement net/averaging/allreduce net/averaging/matchmaking net/averaging/planning
  net/averaging/state net/training LINKS apiary_net_core)
apiary_library(apiary_net_real FOLDERS net/real net/real/addresses net/real/libp2p net/real/loop net/real/nat
  net/real/transports
  LINKS apiary_net PkgConfig::LIBEVENT PkgConfig::CARES PkgConfig::MINIUPNPC natpmp::natpmp ${CMAKE_DL_LIBS})

apiary_library(apiary_api FOLDERS api LINKS apiary_net apiary_net_real)
include(cmake/library.cmake)
include(cmake/cuda.cmake)
if(NOT APIARY_PROGRAMS)
  return()
endif()

apiary_library(apiary_compute_cpu FOLDERS compute/cpu LINKS apiary_compute dnnl::dnnl)
apiary_library(apiary_results FOLDERS results SOURCES ${GENERATED_DIR}/version.c ${GENERATED_DIR}/report_opening.c
  LINKS apiary_base SQLite::SQLite3)
add_dependencies(apiary_results apiary_commit)
apiary_library(apiary_scenarios FOLDERS scenarios/loader scenarios/runner scenarios/workloads
  SOURCES scenarios/loader/toml_reader.cpp ${GENERATED_DIR}/presets.c
  LINKS apiary_net apiary_results PkgConfig::TOMLPLUSPLUS)

apiary_library(apiary_sim FOLDERS sim sim/explore LINKS apiary_scenarios)
# The linker sends these calls of net/world.h through sim/explore/seam_check.c, in every program that simulates.
foreach(function world_after world_cancel world_call world_open world_accept world_compute)
  target_link_options(apiary_sim INTERFACE LINKER:--wrap=${function},--undefined=__wrap_${function})
endforeach()

apiary_library(apiary_cli FOLDERS cli/common LINKS apiary_scenarios)
apiary_library(apiary_cli_sim FOLDERS cli/sim LINKS apiary_cli apiary_sim)
apiary_library(apiary_cli_real FOLDERS cli/real cli/real/calibrate cli/real/run cli/real/server cli/real/survey
  LINKS apiary_cli apiary_api apiary_compute_cpu PkgConfig::LIBEVENT_HTTP PkgConfig::YAML)

function(apiary_program name main library)
  add_executable(${name} ${main})
  target_link_libraries(${name} ${library})
  if(SKBUILD)
    install(TARGETS ${name} RUNTIME DESTINATION apiary/bin)
  else()
    install(TARGETS ${name})
  endif()
endfunction()

apiary_program(sim cli/sim/main.c apiary_cli_sim)
if(JEMALLOC_LIBRARY)
  target_link_libraries(sim ${JEMALLOC_LIBRARY})
endif()
apiary_program(real cli/real/main.c apiary_cli_real)
apiary_program(results cli/results/main.c apiary_results)

# The one file in which the compiler may fuse multiply-adds: nothing simulated runs through it.
set_source_files_properties(compute/cpu/rows.c PROPERTIES
  COMPILE_OPTIONS "-O3;-ffp-contract=fast;-fopenmp-simd;-fno-trapping-math")
# xxHash forces functions inline through pointers, which gcc cannot do at -Og.
set_source_files_properties(base/checksum.c PROPERTIES COMPILE_OPTIONS -O3)
# Its micro-kernel keeps to registers only once its loops are unrolled.
set_source_files_properties(compute/cpu/packed_product.c PROPERTIES COMPILE_OPTIONS -O3)

if(TARGET apiary_cuda)
  add_dependencies(real apiary_cuda)
endif()

if(NOT SKBUILD)
  include(cmake/package.cmake)
endif()

if(APIARY_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(APIARY_BENCH)
  add_subdirectory(tests/bench)
endif()
