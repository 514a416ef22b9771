# What is installed beside the programs and the library, and the Debian packages.
foreach(program sim real results)
  install(FILES packaging/completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
          RENAME ${program})
endforeach()
install(FILES README.md DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/apiary)
install(DIRECTORY docs examples DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/apiary PATTERN __pycache__ EXCLUDE)
install(FILES ${GENERATED_DIR}/report_licences.txt DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/apiary RENAME copyright)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_NAME apiary)
set(CPACK_PACKAGE_CONTACT "The Apiary maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "hivemind's DHT, averaging and experts in C, simulated or on real sockets")
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEB_COMPONENT_INSTALL ON)

set(CPACK_DEBIAN_MAIN_PACKAGE_NAME apiary)
set(CPACK_DEBIAN_MAIN_DESCRIPTION "The programs sim, real and results, and libapiary with its headers.")
set(CPACK_DEBIAN_MAIN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_MAIN_PACKAGE_SUGGESTS "apiary-cuda, libucx0, bash-completion")

# A package of its own, so that the programs need no CUDA. cuBLAS comes from too many places to be a dependency.
set(CPACK_DEBIAN_CUDA_PACKAGE_NAME apiary-cuda)
set(CPACK_DEBIAN_CUDA_DESCRIPTION "The CUDA module. It needs NVIDIA's driver, and cuBLAS 12 or 13.")
set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS "apiary (= ${PROJECT_VERSION})")
set(CPACK_DEBIAN_CUDA_PACKAGE_SUGGESTS "libcublas13 | libcublas12, libnccl2 (>= 2.26)")
include(CPack)
