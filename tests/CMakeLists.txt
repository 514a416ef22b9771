add_subdirectory(devices)
add_subdirectory(emulation)
add_subdirectory(fuzz)
add_subdirectory(races)

pkg_check_modules(CRITERION IMPORTED_TARGET criterion)
if(NOT CRITERION_FOUND)
  message(STATUS "No Criterion: building without the tests")
  return()
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/tests/(bench|devices|emulation|fuzz|interop|races)/[^/]*$")
# The search for NVIDIA's libraries needs no CUDA, and is tested on its own.
add_executable(apiary_tests ${sources} ${PROJECT_SOURCE_DIR}/compute/cuda/libraries.c)
target_link_libraries(apiary_tests apiary_sim apiary_cli_real apiary_device_suite PkgConfig::CRITERION)
# Criterion's macros make these warnings, and are slow to optimize.
target_compile_options(apiary_tests PRIVATE -Og -g1 -Wno-missing-prototypes -Wno-format-nonliteral -Wno-sign-compare)
string(REPLACE "," "+" sanitizers "${APIARY_SANITIZE}") # a comma would end the expression
target_compile_definitions(apiary_tests PRIVATE SOURCE_DIR="${PROJECT_SOURCE_DIR}" BINARY_DIR="${PROJECT_BINARY_DIR}"
  SANITIZED=$<BOOL:${sanitizers}>)
add_dependencies(apiary_tests sim real results apiary device-check device-check-sanitized emulated_modules)
# Each line is a target of the product and one that it links, for layout_test.c.
get_directory_property(targets DIRECTORY ${PROJECT_SOURCE_DIR} BUILDSYSTEM_TARGETS)
set(lines "")
foreach(target ${targets})
  get_target_property(links ${target} LINK_LIBRARIES)
  list(TRANSFORM links PREPEND "${target} ")
  list(APPEND lines ${links})
endforeach()
list(JOIN lines "\n" lines)
file(WRITE ${GENERATED_DIR}/target_links.txt "${lines}\n")

add_test(NAME all COMMAND apiary_tests --timeout 300)
