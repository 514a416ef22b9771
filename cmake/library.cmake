# libapiary. The programs link the same code statically.
set_source_files_properties(api/task.c PROPERTIES COMPILE_DEFINITIONS APIARY_VERSION="${PROJECT_VERSION}")

add_library(apiary SHARED ${GENERATED_DIR}/empty.c)
file(CONFIGURE OUTPUT ${GENERATED_DIR}/empty.c CONTENT "#include \"api/apiary.h\"\n")
file(CONFIGURE OUTPUT ${GENERATED_DIR}/exports.map CONTENT "{ global: apiary_*; local: *; };\n")
target_link_libraries(apiary PRIVATE -Wl,--whole-archive apiary_api -Wl,--no-whole-archive)
target_link_options(apiary PRIVATE LINKER:--version-script=${GENERATED_DIR}/exports.map LINKER:--as-needed)
set_target_properties(apiary PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# In a wheel it lies inside the Python package.
if(SKBUILD)
  install(TARGETS apiary LIBRARY DESTINATION apiary)
  return()
endif()

file(GLOB public_headers CONFIGURE_DEPENDS api/apiary*.h)
set_target_properties(apiary PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 PUBLIC_HEADER "${public_headers}")
install(TARGETS apiary EXPORT apiary INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT apiary NAMESPACE Apiary:: FILE ApiaryConfig.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/Apiary)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(${GENERATED_DIR}/ApiaryConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${GENERATED_DIR}/ApiaryConfigVersion.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/Apiary)

# Relative to itself, so that it is right under any prefix.
file(RELATIVE_PATH include_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(WRITE ${GENERATED_DIR}/apiary.pc "Name: apiary
Description: hivemind's DHT and decentralized averaging
Version: ${PROJECT_VERSION}
Cflags: -I\${pcfiledir}/${include_from_pkgconfig}
Libs: -L\${pcfiledir}/.. -lapiary
")
install(FILES ${GENERATED_DIR}/apiary.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
