find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(OpenSSL 3 REQUIRED)
pkg_check_modules(LIBEVENT REQUIRED IMPORTED_TARGET libevent_core)
pkg_check_modules(CARES REQUIRED IMPORTED_TARGET libcares>=1.18)
pkg_check_modules(PROTOBUF_C REQUIRED IMPORTED_TARGET libprotobuf-c)
pkg_search_module(MSGPACK REQUIRED IMPORTED_TARGET msgpack-c msgpack)
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(SODIUM REQUIRED IMPORTED_TARGET libsodium)
# Only its header is used, so nothing depends on it at run time.
pkg_check_modules(XXHASH REQUIRED libxxhash>=0.8)
pkg_check_modules(MINIUPNPC REQUIRED IMPORTED_TARGET miniupnpc)
# libnatpmp comes without a file for pkg-config.
find_library(NATPMP_LIBRARY natpmp REQUIRED)
find_path(NATPMP_INCLUDE_DIR natpmp.h REQUIRED)
add_library(natpmp::natpmp INTERFACE IMPORTED)
target_link_libraries(natpmp::natpmp INTERFACE ${NATPMP_LIBRARY})
target_include_directories(natpmp::natpmp INTERFACE ${NATPMP_INCLUDE_DIR})
find_program(PROTOC_C protoc-c REQUIRED)
if(NOT APIARY_PROGRAMS)
  return()
endif()

find_package(SQLite3 REQUIRED)
pkg_check_modules(LIBEVENT_HTTP REQUIRED IMPORTED_TARGET libevent_extra)
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-0.1)
pkg_check_modules(TOMLPLUSPLUS REQUIRED IMPORTED_TARGET tomlplusplus)

# Optional. The sanitizers bring an allocator of their own.
if(NOT APIARY_SANITIZE)
  find_library(JEMALLOC_LIBRARY jemalloc)
endif()

# oneDNN's own CMake package asks for OpenCL's headers, which the CPU functions do not need.
find_library(DNNL_LIBRARY dnnl REQUIRED)
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.h REQUIRED)
add_library(dnnl::dnnl INTERFACE IMPORTED)
target_link_libraries(dnnl::dnnl INTERFACE ${DNNL_LIBRARY})
target_include_directories(dnnl::dnnl INTERFACE ${DNNL_INCLUDE_DIR})
